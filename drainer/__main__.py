from drainer.cli.main import main

main()
