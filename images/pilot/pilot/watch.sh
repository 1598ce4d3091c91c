# Decides when a pilot ends, and writes its exit record. It reads the slot's state from the startd,
# not from the collector.
# The script that sources it defines daemons_run, stop_daemons and clean_up, and sets $dir, $logs and $collectors.

SECONDS=0
exec 3>&1 4>&2 # a signal may come while a command's output is redirected
logs='' collectors='' child=''
jobs_run=0 busy_seconds=0 running=0 takes_jobs_until=0
drain='' drains_since='' # the request to drain, and when the startd was told to take no more jobs
unreachable='' refusals=0 # why the last ping of the collector failed, and how often it refused the token

say() { printf '%(%FT%T%z)T %s\n' -1 "$*"; }

# Runs a command with a deadline. Bash handles a signal at once only while it is in `wait`.
within() {
    timeout -k 1 "$@" &
    child=$!
    wait_for_child
}

# Like `within`, but it also stops the command when there is news of draining.
until_news() {
    timeout -k 1 "$@" &
    child=$!
    [[ ${PILOT_DRAIN_FILE:-} ]] && {
        # Nothing writes to this input, so `read` waits without starting a process.
        while read -rt 0.5; (($? > 128)) && kill -0 "$child"; do
            has_news && kill "$child"
        done <> <(:) &>/dev/null 3>&- 4>&- &
    }
    wait_for_child
}

wait_for_child() {
    wait "$child" 2>/dev/null
    local code=$?
    child=''
    return $code
}

# The request is news until the startd obeys it. After that, the startd's log shows that a job may have ended.
has_news() {
    if startd_drains; then
        [[ $logs/StartLog -nt $logs/queried ]]
    else
        asked_to_drain
    fi
}

# Sets $drain. It opens the file, because a network file system may show an old size until then.
asked_to_drain() {
    local reason=''
    [[ $drain ]] && return
    [[ -f ${PILOT_DRAIN_FILE:-} ]] && read -rN 200 reason 2>/dev/null <"$PILOT_DRAIN_FILE"
    [[ $reason ]] || return
    reason=${reason%$'\n'}
    drain="asked to drain (${reason//[^[:print:]]/ })"
}

# Only for the time before the startd starts.
end_if_asked() { ! asked_to_drain || end drained "$drain"; }

# START is false from GLIDEIN_ToRetire on, and the startd tests it whenever a job is about to start.
# CLAIM_WORKLIFE keeps a schedd from trying to reuse a claim. IsOwner changes the slot's state, and only that
# makes the startd tell the collector. The text is lost if nothing reads the pipe yet.
# HTCondor's own draining and peaceful shutdown would evict a job that asks for no retirement time,
# and a reconfiguration blocks the startd for seconds.
take_no_more_jobs() {
    [[ $drains_since ]] || { say "$drain"; drains_since=$(date +%s); }
    printf '%s\n' "GLIDEIN_ToRetire = $drains_since" "CLAIM_WORKLIFE = 0" "IsOwner = true" - 1<>"$dir/drain.pipe"
}

startd_drains() { [[ $drains_since ]] && ((takes_jobs_until && takes_jobs_until <= drains_since)); }

clamp() { echo $(($1 < $2 ? $2 : $1 > $3 ? $3 : $1)); }

on_sigterm() {
    trap '' TERM INT HUP
    [[ $child ]] && kill "$child" 2>/dev/null
    # The job counts may be a few seconds old.
    [[ $logs ]] && query_startd 1
    end sigterm "told to stop while $running jobs ran"
}

end() {
    local cause=$1 detail code=0 log record
    trap '' TERM INT HUP
    exec >&3 2>&4
    say "ending ($cause): $2"
    stop_daemons
    if [[ $cause == failed || $cause == no_collector ]]; then
        code=1
        [[ $logs ]] && for log in "$logs"/{Gpu,Container,Master,Start,Ping}Log "$logs"/{StarterLog*,StartdOutput}; do
            [[ -s $log ]] && echo "--- ${log##*/}" && tail -n 20 "$log" | cut -c -300
        done
    fi
    detail=$(printf %s "$2" | LC_ALL=C tr -cs ' -~' ' ' | tr '"\\' "'/" | cut -c -480)
    printf -v record '{"version":1,"cause":"%s","detail":"%s","jobs_run":%d,"busy_seconds":%d}' \
        "$cause" "$detail" "$jobs_run" "$busy_seconds"
    [[ -f /dev/termination-log && -w /dev/termination-log ]] && echo "$record" >/dev/termination-log
    clean_up
    # Version 0.1.0 of the service skips a record whose cause it does not know, and reads the one before.
    [[ $cause == drained ]] && echo "PILOT-EXIT ${record/drained/idle}"
    echo "PILOT-EXIT $record"
    exit $code
}

before_ping() { :; }
before_query() { :; }
on_startd_timeout() { end failed "the startd has not answered for 10 minutes"; }

# Fails if no collector lets this pilot advertise, and $unreachable says why. A draining pilot needs none.
ping_collector() {
    local collector ping_timeout refused=''
    ping_timeout=$(clamp $((PILOT_CONNECT_TIMEOUT / 2)) 3 20)
    before_ping
    for collector in $(set -f && shuf -e -- ${collectors//,/ }); do
        if _CONDOR_COLLECTOR_HOST=$collector until_news "$ping_timeout" \
            condor_ping -type collector -verbose ADVERTISE_STARTD >"$logs/PingLog" 2>&1; then
            unreachable='' refusals=0
            return 0
        fi
        asked_to_drain && return
        grep -qE 'AUTHENTICATE:|DENIED' "$logs/PingLog" && refused=$collector
    done
    if [[ $refused ]]; then
        unreachable="the collector $refused refused the token; check its pool, expiry, identity and scopes"
        ((++refusals))
    else
        unreachable="no answer from the collector $collectors; check the address, DNS and outbound firewall"
        refusals=0
    fi
    return 1
}

reach_collector() {
    local since=$SECONDS pause=1
    until ping_collector; do
        # Waiting does not fix a refused token, so give the machine back early.
        ((refusals >= 3 || SECONDS - since >= PILOT_CONNECT_TIMEOUT || SECONDS >= PILOT_LIFETIME)) &&
            end no_collector "$unreachable"
        until_news $((pause + 1)) sleep "$pause"
        end_if_asked
        pause=$(clamp $((pause * 2)) 1 "$(clamp $((PILOT_CONNECT_TIMEOUT / 10)) 1 30)")
    done
    end_if_asked
}

# Sets $running, $jobs_run, $busy_seconds and $takes_jobs_until, all as they were at one moment.
# A new claim counts as running, because its job starts soon.
query_startd() {
    local address active started finished so_far last total=0
    : >"$logs/queried"
    [[ -s $logs/.startd_address ]] && read -r address <"$logs/.startd_address" || return
    _CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS=FS within "$1" condor_status -direct "$address" -af \
        'Activity != "Idle" || (State == "Claimed" && time() - EnteredCurrentActivity < 12)' \
        'JobStarts ?: 0' \
        'int((JobBusyTimeAvg ?: 0) * (JobBusyTimeCount ?: 0) + 0.5)' \
        'ifThenElse(Activity == "Idle", 0, (time() - JobStart) ?: 0)' \
        'GLIDEIN_ToRetire ?: 0' >"$logs/slots" 2>/dev/null
    [[ -s $logs/slots ]] || return
    running=0 takes_jobs_until=0
    while read -r active started finished so_far last; do
        [[ $started$finished$so_far$last =~ ^[0-9]+$ ]] || continue
        [[ $active == true ]] && ((++running))
        ((last > takes_jobs_until)) && takes_jobs_until=$last
        ((total += so_far, jobs_run = started, busy_seconds = finished + total))
    done <"$logs/slots"
    return 0
}

# Returns only if the daemons end by themselves.
watch() {
    local shortest=$((PILOT_IDLE_TIMEOUT < PILOT_LIFETIME ? PILOT_IDLE_TIMEOUT : PILOT_LIFETIME))
    local tick ping_every seen=0 up=''
    local answered=$SECONDS idle_since=$SECONDS pinged=$SECONDS lost_since=''
    tick=$(clamp $(((shortest < PILOT_CONNECT_TIMEOUT ? shortest : PILOT_CONNECT_TIMEOUT) / 20)) 1 10)
    ping_every=$(clamp $((PILOT_CONNECT_TIMEOUT / 2)) 1 300)
    while daemons_run; do
        before_query
        asked_to_drain && ! startd_drains && take_no_more_jobs
        if query_startd 20; then
            [[ $up ]] || { say "the slot is up"; up=1 idle_since=$SECONDS; }
            answered=$SECONDS
            # No job can start after an answer that shows both of these.
            startd_drains && ((!running)) && end drained "$drain"
        fi
        ((SECONDS - answered < 600)) || on_startd_timeout
        ((running || jobs_run > seen)) && idle_since=$SECONDS seen=$jobs_run
        if ((running)); then
            # Running jobs need no collector, so a collector outage must not end them.
            unreachable='' lost_since=''
            ((SECONDS < PILOT_LIFETIME + PILOT_RETIREMENT)) ||
                end lifetime "the retirement period ended while $running jobs ran"
        else
            check_limits
        fi
        until_news 11 sleep "$([[ $up ]] && echo "$tick" || echo 0.5)"
    done
}

# The collector may answer although no schedd can find or reach this pilot. That is a failure, not an idle exit.
check_visible() {
    if grep -qs 'CCBListener: connection .* failed' "$logs/StartLog" && ! grep -qs 'registered with CCB' "$logs/StartLog"; then
        end no_collector "no CCB broker accepted it; check ccb, and the outbound firewall"
    fi
    within 10 condor_status -constraint "PilotName == $(condor_config_val SLOT1_PilotName)" -af Name \
        >"$logs/slots" 2>/dev/null && [[ ! -s $logs/slots ]] &&
        end no_collector "the collector answers, but does not list this pilot; see its log, and COLLECTOR_REQUIREMENTS"
}

# Ends a pilot that has no job, if it has reached a limit. It uses the local variables of `watch`.
check_limits() {
    ((SECONDS < PILOT_LIFETIME)) || end lifetime "its lifetime of $PILOT_LIFETIME s is over"
    if [[ $up ]] && ((SECONDS - idle_since >= PILOT_IDLE_TIMEOUT && (jobs_run || SECONDS >= PILOT_WAIT))); then
        [[ $unreachable ]] && end no_collector "$unreachable"
        ((jobs_run || SECONDS - idle_since < 10)) || check_visible
        end idle "no job for $((SECONDS - idle_since)) s"
    fi
    [[ $lost_since ]] && ((SECONDS - lost_since >= PILOT_CONNECT_TIMEOUT)) && { ping_collector || end no_collector "$unreachable"; }
    if ((SECONDS - pinged >= ping_every)); then
        pinged=$SECONDS
        ping_collector || lost_since=${lost_since:-$pinged}
    fi
    [[ $unreachable ]] || lost_since=''
}
