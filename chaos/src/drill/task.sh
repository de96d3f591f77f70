# The task of every drill job. It writes a journal line when it starts, ten times a second, and at its end,
# to the file $3 or else to standard output. It ends after $1 such ticks, or on SIGUSR1, or once a file
# go-JOB appears, and exits with $2.
ticks=$1
trap 'ticks=0' USR1
exec 2> /dev/null
[ -z "$3" ] || exec >> "$3"
say() {
  echo "$1 $BERTH_JOB_ID.$BERTH_ATTEMPT $BERTH_NODE $BERTH_TASK_RANK ${CUDA_VISIBLE_DEVICES:--} ${BERTH_SSD:--}"
  [ -z "$BERTH_SSD" ] || [ "$1" = no-share ] || [ -e "$BERTH_SSD/$BERTH_TASK_RANK" ] || say no-share
}
[ -z "$BERTH_SSD" ] || true > "$BERTH_SSD/$BERTH_TASK_RANK"
say start
while [ $((ticks -= 1)) -ge 0 ] && [ ! -e "go-$BERTH_JOB_ID" ]; do
  sleep 0.1
  say alive
done
say end
exit "$2"
