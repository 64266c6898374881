#!/usr/bin/env bash
# Device memory through libucp. It needs an NVIDIA GPU, and on the path laneway, ucx_perftest with its CUDA module,
# Open MPI, and a python3 with mpi4py and CuPy.
set -euo pipefail
export LANEWAY_LOG=info UCX_NET_DEVICES=lo OMPI_MCA_oob_tcp_if_include=lo

# expect TEXT PATTERN...
expect() {
    echo "$1"
    for pattern in "${@:2}"; do
        grep -q "$pattern" <<<"$1" || { echo "nothing matches: $pattern" && return 1; }
    done
}

for list in sm,self,cuda tcp,self,cuda_copy; do
    said=$(UCX_TLS=$list timeout 60 laneway run -- mpiexec -n 2 python3 "$(dirname "$0")/programs/device_arrays.py" 2>&1) ||
        said+=" (failed)"
    lane=$([[ $list == sm* ]] && echo cuda_ipc || echo tcp)
    expect "$said" "rank 0 is right" "rank 1 is right" "an endpoint sent .*$lane/"
    [[ $said != *"(failed)" ]]
done

export UCX_RNDV_FRAG_MEM_TYPE=cuda UCX_TLS=tcp,cuda_copy,cuda_ipc
perftest=(timeout 60 laneway run -- ucx_perftest -t tag_bw -m cuda -s 1000000 -e -n 20000 -w 1000)
"${perftest[@]}" &
until grep -q ':3419 0*:0000 0A' /proc/net/tcp; do
    kill -0 $!
    sleep 0.1
done
said=$("${perftest[@]}" 127.0.0.1 2>&1) || said+=" (failed)"
expect "$said" "libucp is Laneway" "Final: *20000 " "an endpoint sent .*cuda_ipc/"
[[ $said != *"(failed)" ]]
wait $!
