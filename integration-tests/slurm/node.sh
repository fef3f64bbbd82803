#!/bin/bash
# Runs a Slurm of one node in the current folder, until its standard input is closed. It is the first
# process of new namespaces, so it has no network but loopback, and all that it starts ends with it.
set -euo pipefail
(($$ == 1)) || { echo "node.sh must run in namespaces of its own" >&2; exit 1; }

hostname localhost
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo

mkdir state spool
touch gpu{0..3}
echo "Name=gpu File=$PWD/gpu[0-3]" >gres.conf
mungekey --keyfile=munge.key
munged --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" --pid-file="$PWD/munged.pid" \
  --seed-file="$PWD/munged.seed" --log-file="$PWD/munged.log"
slurmctld -D &
slurmd -D &
cat
