# shellcheck shell=bash
# What comes before the script of every job.
set -eu
exec 2>&1
export PATH=$BUILD:/usr/sbin:/usr/bin:/sbin:/bin
export OMPI=$CLIENTS/ompi MPICH=$CLIENTS/mpich WHEELS=$CLIENTS/wheels UCX_NET_DEVICES=lo
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
ip link set lo up

# build PREFIX ARGUMENT...: compiles against what is installed there, which the program then prefers to any other path.
build() {
    local prefix=$1
    shift
    cc -isystem "$prefix/include" "$@" -L"$prefix/lib" -Wl,--disable-new-dtags,-rpath,"$prefix/lib" -pthread
}

# Waits for a server at the port that UCX's programs use.
await_server() {
    until [[ $(ss -Hltn 'sport = 13337') ]]; do sleep 0.01; done
}

# pair CLIENT_ARGUMENTS COMMAND...: runs a server, and the same command with more arguments as its client.
pair() {
    local -a more
    read -ra more <<<"$1"
    shift
    echo "running $*"
    laneway run -- "$@" &
    await_server
    laneway run -- "$@" "${more[@]}"
    wait $!
}

# Has launchers reach this host under the name `elsewhere`, by an `ssh` that drops the environment as a real one does.
add_host_elsewhere() {
    ip link add near type veth peer name far
    ip address add 192.0.2.1/24 dev near
    ip link set near up && ip link set far up
    # shellcheck disable=SC2016 # The script that is written expands them.
    printf '%s\n' '#!/bin/sh' 'while [ "$1" != elsewhere ]; do shift; done; shift' \
        'exec env -i PATH="$PATH" HOME="$HOME" TMPDIR="$TMPDIR" sh -c "$*"' >ssh
    chmod +x ssh
    PATH=$PWD:$PATH
}
