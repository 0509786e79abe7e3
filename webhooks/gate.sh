# Each container's preStop hook: waits until drainer says "open", or drainTimeout has passed.
# The arguments are the container's own hook, which runs afterwards.
(
  set -f
  bb=/.drainer/busybox
  { read -r uid; read -r namespace; read -r name; read -r ip; read -r limit; read -r urls; } </.drainer/pod
  $bb sleep "$limit" &
  timer=$!
  # A busybox built without wget's -T, such as Debian's, crashes on it.
  case `$bb wget --help 2>&1` in *"-T SEC"*) fetch="wget -T 3" ;; *) fetch="timeout 10 $bb wget" ;; esac
  while :; do
    for url in $urls; do
      case `$bb $fetch -q -Y off -O - "$url/v1/gate/$uid?namespace=$namespace&name=$name"` in
        *open) kill $timer; exit ;;
      esac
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
