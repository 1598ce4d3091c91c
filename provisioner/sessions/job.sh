#!/bin/sh
# A session's job. `run` is its main process; the client calls the other commands through condor_ssh_to_job.
# It runs in the user's image, so it needs only a POSIX shell and the commands that busybox has.
# session.py knows the exit codes.

scratch=$_CONDOR_SCRATCH_DIR
state=$scratch/.session

run() {
    kind=$1 folder=$2 idle_timeout=$4 patience=$5 only_private=$6
    started=$(date +%s)
    seen=$started
    mkdir "$scratch/out"
    find_starter
    find_account
    [ "$private" -ge "$only_private" ] || exit 13
    # The path of a socket must be short. As the host in a URL, it must also be in lower case.
    sockets=/tmp/session.$(random_hex 6)
    mkdir -m 700 "$sockets" || exit 1
    cp "$0" "$sockets/job.sh"
    choose_directory
    echo $$ >"$sockets/pid"
    echo $((started + $3)) >"$sockets/end"
    echo "$started" >"$sockets/started"
    echo "$PWD" >"$sockets/directory"
    random_hex 24 >"$sockets/token"
    describe >"$sockets/place"
    trap 'finish 0' TERM INT
    trap : USR1
    ln -s "$sockets" "$state"

    while :; do
        [ "$server" ] || { [ "$kind" = hub ] && [ ! -e "$state/start" ]; } || start_server
        now=$(date +%s)
        read -r end <"$state/end"
        [ ! -e "$state/entered" ] || patience=$idle_timeout
        [ -z "$(logins)" ] || seen=$now
        [ ! -s "$state/status" ] || finish_as_server "$(cat "$state/status")"
        [ "$now" -lt "$end" ] || finish 10
        [ $((now - seen)) -lt "$patience" ] || finish 11
        sleep 3 &
        wait $! # a signal ends this at once
    done
}

random_hex() {
    od -An -N"$1" -tx1 /dev/urandom | tr -d ' \n'
}

find_starter() {
    starter=$PPID pid=$PPID
    while read -r _ name _ parent _ 2>/dev/null <"/proc/$pid/stat"; do
        [ "$name" != "(condor_starter)" ] || { starter=$pid && return; }
        pid=$parent
    done
}

# The process ids of this job's ssh servers.
logins() {
    for file in /proc/[0-9]*/stat; do
        read -r pid name _ parent _ 2>/dev/null <"$file" || continue
        case "$parent $name" in "$starter (sshd"*) echo "$pid" ;; esac
    done
}

# A starter that is not root runs all jobs under its own account.
find_account() {
    for_one_user=0
    ! grep -q '^PilotUser = ' "$scratch/.machine.ad" || for_one_user=1
    private=$for_one_user
    [ "$(real_uid "$starter")" = "$(real_uid $$)" ] || private=1
}

# A starter that is root sometimes takes the job's uid as its effective one.
real_uid() {
    while read -r name uid _; do [ "$name" != Uid: ] || echo "$uid"; done <"/proc/$1/status"
}

# HTCondor sends back what is in out/.
choose_directory() {
    in_home=0
    case $HOME in "$scratch"*) ;; *) [ $for_one_user = 0 ] || [ ! -w "$HOME" ] || in_home=1 ;; esac
    if [ $in_home = 1 ]; then
        rm -rf "${scratch:?}/$folder"
        [ "$kind" != hub ] || rmdir "$HOME/$folder" 2>/dev/null # made in case the machine had no home
    else
        export HOME="$scratch/out/$folder" XDG_CACHE_HOME="$scratch/cache"
        mv "$scratch/$folder" "$HOME" 2>/dev/null || mkdir "$HOME"
    fi
    cd "$HOME" || exit 1
}

describe() {
    has_tmux=0
    ! command -v tmux >/dev/null || has_tmux=1
    echo "PLACE $sockets $in_home $private $has_tmux $(cat "$sockets/token")"
}

start_server() {
    {
        "serve_$kind" >"$state/log" 2>&1 &
        echo $! >"$state/server.pid"
        wait $!
        echo $? >"$state/status"
        kill -USR1 $$
    } &
    server=$!
}

find_shell() {
    SHELL=$(command -v bash || echo /bin/sh)
    export SHELL
}

# tmux is started here, since HTCondor kills what a login has started when the login ends.
serve_shell() {
    command -v tmux >/dev/null || exec sleep 2147483647
    find_shell
    # A login shell would lose the image's PATH. `wait-for` returns when the last shell has ended.
    exec tmux -S "$sockets/server" set -g default-command "$SHELL" \; set -g history-limit 50000 \; \
        set -g status-right "#(/bin/sh $sockets/job.sh left) | Ctrl-b d leaves it running" \; \
        set -g status-right-length 60 \; new-session -d \; wait-for never
}

serve_jupyter() {
    export JUPYTER_TOKEN_FILE="$sockets/token"
    jupyter_with jupyter-lab --no-browser
}

# The hub's variables and command arrive through ssh, so that they are in no file on the access point.
serve_hub() {
    . "$state/start"
    : >"$state/start"
    # The hub does not know where its socket is in the job.
    hub=http+unix://%2Ftmp%2F${sockets##*/}%2Fhub
    export JUPYTERHUB_API_URL="$hub${JUPYTERHUB_API_URL#http+unix://hub}"
    export JUPYTERHUB_ACTIVITY_URL="$hub${JUPYTERHUB_ACTIVITY_URL#http+unix://hub}"
    jupyter_with "$@"
}

# Other jobs in the pilot could connect to a TCP port, of the server or of a kernel.
jupyter_with() {
    find_shell
    export JUPYTER_RUNTIME_DIR="$sockets"
    # A shell starts its background commands with SIGINT ignored, and Jupyter's terminals would inherit that.
    ! env --default-signal true 2>/dev/null || set -- env --default-signal "$@"
    exec "$@" --ServerApp.sock="$sockets/server" --KernelManager.transport=ipc
}

finish_as_server() {
    case $1 in 0 | 127) finish "$1" ;; esac
    [ "$kind" != shell ] || [ -s "$state/log" ] || finish 0
    tail -n 200 "$state/log" >"$HOME/session-error.log"
    finish 12
}

finish() {
    trap '' TERM INT USR1
    : >"$state/ended"
    if [ "$server" ] && [ ! -s "$state/status" ]; then
        [ "$kind" != shell ] || tmux -S "$sockets/server" kill-server 2>/dev/null
        kill "$(cat "$state/server.pid")"
        for _ in 1 2 3; do [ -s "$state/status" ] || sleep 1; done
    fi
    if [ ! -e "$state/entered" ] && [ "$kind" = hub ]; then
        rm -rf "${scratch:?}/out/$folder" # this unused copy may be older than what is in the home by now
    elif [ $in_home = 0 ]; then
        make_transferable
    fi
    rm -rf "$sockets" "$state"
    # HTCondor keeps a job running for as long as it has a login.
    for pid in $(logins); do kill "$pid"; done
    exit "$1"
}

# One socket, unreadable file, read-only directory or link to a directory would make the whole transfer fail.
make_transferable() {
    chmod -R u+rwX "$HOME"
    lost=$(remove_untransferable "$HOME")
    [ -z "$lost" ] || printf '%s\n' "$lost" >"$HOME/session-not-copied.txt"
}

# Many images have no `find`.
remove_untransferable() {
    for file in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        if [ -d "$file" ] && [ ! -L "$file" ]; then
            remove_untransferable "$file"
        elif [ ! -f "$file" ] || [ ! -r "$file" ]; then
            { [ -e "$file" ] || [ -L "$file" ]; } && ls -ld "$file" && rm -f "$file"
        fi
    done
}

enter() {
    [ ! -e "$state/ended" ] && [ ! -s "$state/status" ] || exit 1
    if [ -e "$state/start" ]; then
        cat >/dev/null
    else
        cat >"$state/start.new" && [ -s "$state/start.new" ] && mv "$state/start.new" "$state/start"
    fi
    : >"$state/entered"
    rm -f "$state/hub" # of an earlier tunnel
    kill -USR1 "$(cat "$state/pid")" && cat "$state/place"
}

hold() {
    echo HOLDING
    exec cat >/dev/null
}

attach() {
    if command -v tmux >/dev/null; then
        for _ in 1 2 3 4 5; do tmux -S "$state/server" has-session 2>/dev/null && break || sleep 1; done
        tmux -u -S "$state/server" attach ||
            TERM=xterm exec tmux -u -S "$state/server" attach # the image may not know the user's terminal
    else
        (script)
        stop
    fi
}

script() {
    find_shell
    cd "$(cat "$state/directory")" && HOME=$PWD exec "$SHELL"
}

left() {
    echo "$((($(cat "$state/end") - $(date +%s)) / 60)) min left"
}

limit() {
    echo $(($(cat "$state/started") + $1)) >"$state/end.new" && mv "$state/end.new" "$state/end"
}

stop() {
    : >"$state/ended"
    kill "$(cat "$state/pid")"
}

server=
"$@"
