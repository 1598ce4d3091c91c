# The accounts of the daemons and the jobs. Sourced by the entry point, and by install-tree.
# A pilot that is made for one user has that user's account in PILOT_USER, _UID, _GID, _GROUPS and _HOME.

# A root startd needs an account for its own files. It must differ from the user's in uid and in name.
daemon_uid=10000 daemon_name=pilot
[[ ${PILOT_UID:-} != "$daemon_uid" ]] || daemon_uid=10001
[[ ${PILOT_USER:-} != "$daemon_name" ]] || daemon_name=condor

# Writes the files passwd and group in the directory $1. The first line with a name or an id is the one that counts.
write_accounts() {
    local number
    account() { # name, uid, gid, home
        echo "$1:*:$2:$3::${4:-/var/tmp}:/bin/bash" >&5
        echo "$1:x:$3:" >&6
    }
    {
        if [[ ${PILOT_USER:-} ]]; then
            account "$PILOT_USER" "$PILOT_UID" "$PILOT_GID" "${PILOT_HOME:-}"
            for number in ${PILOT_GROUPS:-}; do echo "group$number:x:$number:$PILOT_USER" >&6; done
        elif ((EUID)); then
            account pilot "$EUID" "$(id -g)"
        else
            for number in {1..1024}; do account "slot1_$number" $((20000 + number)) $((20000 + number)); done
        fi
        ((EUID)) || account "$daemon_name" "$daemon_uid" "$daemon_uid"
        account root 0 0 /root
        account nobody 65534 65534
    } 5>"$1/passwd" 6>"$1/group"
}

# HTCondor needs its uid to have a name, and a cluster may pick any uid.
name_accounts() {
    [[ ! ${PILOT_USER:-} ]] && id -un >/dev/null 2>&1 && return
    write_accounts "$dir"
    [[ $(<"$dir/passwd") == "$(cat /etc/passwd 2>/dev/null)" ]] ||
        export LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD=$dir/passwd NSS_WRAPPER_GROUP=$dir/group
}

# No job may run with other ids than its owner's.
check_owner() {
    local id
    [[ ${PILOT_USER:-} ]] || return 0
    [[ $PILOT_USER != root && "${PILOT_UID:-} ${PILOT_GID:-} ${PILOT_GROUPS:-}" =~ ^([1-9][0-9]*\ ){2}[0-9\ ]*$ ]] ||
        end failed "the user $PILOT_USER needs a uid and a gid, and neither may be root's; check the account"
    ((EUID)) || return 0
    [[ "$EUID $(id -g)" == "$PILOT_UID $PILOT_GID" ]] ||
        end failed "it has the ids $EUID:$(id -g), but $PILOT_USER has $PILOT_UID:$PILOT_GID; check what changes the pod's ids"
    for id in ${PILOT_GROUPS:-}; do
        [[ " $(id -G) " == *" $id "* ]] ||
            end failed "it is not in the group $id, as $PILOT_USER is; check what changes the pod's groups"
    done
}

# Runs as root. Each job gets the account that has its slot's name, or the user's, and cannot read the pilot's files.
separate_users() {
    local path uid=${PILOT_UID:-20001} gid=${PILOT_GID:-20001} groups
    groups=$(printf ,%s "$gid" ${PILOT_GROUPS:-})
    setpriv --reuid="$uid" --regid="$gid" --groups="${groups#,}" test ! -r "$token" ||
        end failed "jobs could read the token at $token, or root cannot change its uid; mount it with mode 0400"
    # Kubernetes lets everybody write to a volume and to the exit record. A volume with other files may be shared.
    local others=("${dir%/*}"/*) mode=+t
    ((${#others[@]} > 1)) || mode=go-w
    chmod $mode "${dir%/*}" && chmod 755 "$dir" && chmod 700 "$dir"/{log,spool,tokens,keys,tmp} &&
        chown "$daemon_uid:$daemon_uid" "$dir"/{log,lock,spool,execute,guard.pipe} ||
        end failed "cannot make $dir private; its volume must let root change owners and modes"
    [[ ! -f /dev/termination-log ]] || chmod 600 /dev/termination-log
    for path in $PILOT_PRIVATE_DIRECTORIES; do chmod 1777 "$path"; done
    configure "include : $here/separate_users_config" "CONDOR_IDS = $daemon_uid.$daemon_uid"
    # With a dedicated account, the end of one job would kill the user's other jobs. nss_wrapper sets no groups.
    [[ ! ${PILOT_USER:-} ]] ||
        configure "NOBODY_SLOT_USER = $PILOT_USER" "DEDICATED_EXECUTE_ACCOUNT_REGEXP =" "USERID_MAP = $PILOT_USER=$uid$groups"
}
