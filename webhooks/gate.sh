# Each container's preStop hook: waits until drainer says "open", or drainTimeout has passed.
# The arguments are the container's own hook, which runs afterwards.
(
  set -f
  bb=/.drainer/busybox
  { read -r uid; read -r namespace; read -r name; read -r ip; read -r limit; read -r urls; } </.drainer/pod
  # drainer sends a line each second, so three of silence mean a dead peer. `wget -T` would do the same,
  # but it crashes Debian's busybox.
  ask() {
    { $bb wget -q -Y off -O - "$1/v1/gate/$uid?namespace=$namespace&name=$name" & echo $!; wait; } | (
      while read -r -t 3 line; do
        case $line in open) exit 0 ;; [0-9]*) wget=$line ;; esac
      done
      kill $wget
      exit 1
    )
  }
  $bb sleep "$limit" &
  timer=$!
  while :; do
    for url in $urls; do
      if ask "$url"; then kill $timer; exit; fi
      $bb sleep 0.2
    done
  done &
  wait $timer
  kill $!
) </dev/null >/dev/null 2>&1
case $1 in
  exec) shift; exec "$@" ;;
  sleep) exec /.drainer/busybox sleep "$2" ;;
  http)
    host=${3:-`/.drainer/busybox sed -n 4p /.drainer/pod`}
    case $host in *:*) host="[$host]" ;; esac
    url="$2://$host:$4$5"
    shift 5
    /.drainer/busybox wget -q -Y off -O /dev/null "$@" "$url"
    # The kubelet does not fail a hook for its HTTP status either.
    exit 0 ;;
esac
