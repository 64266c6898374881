#!/usr/bin/env bash
# Installs clients of UCX in target/clients: Open MPI, UCC, MPICH, mpi4py, the OSU benchmarks, UCXX, Dask and NIXL.
set -euo pipefail
cd "$(dirname "$0")/../.."

clients=$PWD/target/clients
# install NAME ARGUMENT...
install() {
    [[ -d $clients/$1/conda-meta ]] || micromamba create --yes --quiet --prefix "$clients/$1" -c conda-forge "${@:2}"
}

python=(mpi4py=4.1.2 numpy python=3.12 ucx=1.22.0)
install ompi openmpi=5.0.11 ucc pip "${python[@]}"
install mpich mpich=5.0.2 "${python[@]}"

# MVAPICH's package has the OSU benchmarks, which run on MPICH as they are.
install osu --no-deps mvapich=4.1
mkdir -p "$clients/mpich/libexec"
cp -r "$clients/osu/libexec/osu-micro-benchmarks" "$clients/mpich/libexec"
ln -sf libmpi.so.12 "$clients/mpich/lib/libmpi.so.0"

# Only mpi4py's source archive has its tests.
if [[ ! -d $clients/mpi4py ]]; then
    "$clients/ompi/bin/python" -m pip download --quiet --no-deps --no-build-isolation --no-binary mpi4py \
        --dest "$clients" mpi4py==4.1.2
    tar --extract --file "$clients/mpi4py-4.1.2.tar.gz" --directory "$clients" --transform 's/-4.1.2//' mpi4py-4.1.2/test
fi

# Each of UCXX's and NIXL's wheels brings a UCX of its own.
if ! cmp --quiet tests/ucp/requirements.txt "$clients/wheels/requirements.txt"; then
    "$clients/ompi/bin/python" -m venv --clear "$clients/wheels"
    "$clients/wheels/bin/pip" install --quiet --no-deps --requirement tests/ucp/requirements.txt
    cp tests/ucp/requirements.txt "$clients/wheels"
fi
