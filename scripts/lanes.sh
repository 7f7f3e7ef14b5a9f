# shellcheck shell=bash
# Runs commands side by side. Needs Linux.

lanes=()
logs=$(mktemp -d)
touch "$logs/summary" "$logs/failures"
trap 'stop_lanes; summarise_lanes; rm -rf "$logs"' EXIT
trap 'exit 130' INT TERM HUP

# lane NAME COMMAND...: starts it, and prints its output in one piece when it ends.
lane() {
  echo "started: $1"
  # Gives the lane its own process group, so that all it starts can be stopped.
  set -m
  run_lane "$@" </dev/null &
  set +m
  lanes+=($!)
}

run_lane() {
  local log=$logs/$BASHPID.log began=$SECONDS status verdict=ok
  # After `||`, a failing command would not stop the lane.
  set +e
  (
    set -e
    "${@:2}"
  ) >"$log" 2>&1
  status=$?
  ((status == 0)) || verdict=FAILED
  ((status == 0)) || tail -n 60 "$log" >>"$logs/failures"
  printf '%-6s %4d s  %s\n' $verdict $((SECONDS - began)) "$1" | tee -a "$logs/summary" >>"$log"
  echo >>"$log"
  flock "$logs" cat "$log"
  rm "$log"
  return $status
}

# Waits for every lane, and fails if any did.
join_lanes() {
  local pid status=0
  for pid in "${lanes[@]}"; do wait "$pid" || status=1; done
  stop_lanes
  return $status
}

stop_lanes() {
  local pid log
  for pid in "${lanes[@]}"; do kill -- "-$pid" 2>/dev/null || true; done
  for pid in "${lanes[@]}"; do
    for _ in {1..50}; do
      kill -0 -- "-$pid" 2>/dev/null || break
      sleep 0.1
    done
    kill -KILL -- "-$pid" 2>/dev/null || true
  done
  lanes=()
  # What an interrupted lane had printed shows where it hung.
  for log in "$logs"/*.log; do [[ ! -f $log ]] || cat "$log"; done
}

# A failed lane's last lines are repeated, since the other lanes' output buries them.
summarise_lanes() {
  cat "$logs/failures" "$logs/summary"
  printf '%11d s  in all\n' $SECONDS
}
