#!/usr/bin/env bash
# Engines on the first nodes and trainers on the rest. The recipe must name an engine.backend.
#
#     sbatch --nodes 4 slurm.sh recipe.yaml [key=value ...]
#
# Submit it again to resume. The recipe, data and output_dir must be on a file system that all nodes share.
# Mooncake and the engines have no authentication: run this only on a network that you trust.
#
#SBATCH --job-name draftsmith
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
set -euo pipefail

ENGINE_NODES=${ENGINE_NODES:-1}
GPUS=${GPUS:-8}                   # per node
REPLICA_GPUS=${REPLICA_GPUS:-1}   # tensor parallelism of each engine
PORT=${PORT:-8400}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=("${nodes[@]:ENGINE_NODES}")
((${#trainers[@]})) || { echo "Ask for more than $ENGINE_NODES nodes." >&2; exit 1; }
replicas=$((GPUS / REPLICA_GPUS))
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

address_of() { getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }'; }

wait_for() { # a port, for as long as the job step that should open it lives
    until (: <"/dev/tcp/$1/$2") 2>/dev/null; do
        kill -0 "$3"
        sleep 2
    done
}

master=$(address_of "${nodes[0]}"):$PORT
given_master=() steps=() urls=()
for node in "${nodes[@]:0:ENGINE_NODES}"; do
    srun --nodes 1 --ntasks 1 --nodelist "$node" draftsmith capture --serve "$@" "${given_master[@]}" \
        engine.host="$(address_of "$node")" engine.port="$PORT" \
        engine.replicas="$replicas" engine.tensor_parallel="$REPLICA_GPUS" &
    steps+=($!)
    wait_for "${master%:*}" "$PORT" "${steps[0]}" # the first node starts the master
    given_master=(engine.master="$master")
done
for ((index = 0; index < ENGINE_NODES; index++)); do
    host=$(address_of "${nodes[index]}")
    for port in $(seq $((PORT + 1)) $((PORT + replicas))); do
        until curl --noproxy '*' --silent --fail --output /dev/null "http://$host:$port/v1/models"; do
            kill -0 "${steps[index]}"
            sleep 2
        done
        urls+=("'http://$host:$port'")
    done
done

srun --nodes "${#trainers[@]}" --ntasks "${#trainers[@]}" --nodelist "$(IFS=,; echo "${trainers[*]}")" --kill-on-bad-exit \
    torchrun --nnodes "${#trainers[@]}" --nproc-per-node "$GPUS" \
    --rdzv-backend c10d --rdzv-endpoint "${trainers[0]}:$((PORT - 1))" --rdzv-id "$SLURM_JOB_ID" \
    -m draftsmith.train "$@" engine.master="$master" engine.urls="[$(IFS=,; echo "${urls[*]}")]"
