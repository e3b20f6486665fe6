#!/usr/bin/env bash
# Engines on the first nodes and trainers on the rest. The recipe must name an engine.backend.
#
#     sbatch --nodes 4 slurm.sh recipe.yaml [key=value ...]
#
# Submit it again to resume. The recipe, data and output_dir must be on a file system that all nodes share.
# Five minutes before the time limit, or on `scancel --batch --signal TERM JOB`, the trainers save and stop.
# Mooncake and the engines have no authentication: run this only on a network that you trust.
#
#SBATCH --job-name draftsmith
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --propagate NONE
#SBATCH --signal B:TERM@300
set -euo pipefail

# RDMA pins its buffers. --propagate NONE keeps the login node's lower limit away.
ulimit -l "$(ulimit -H -l)"
srun=(srun --propagate=MEMLOCK)

ENGINE_NODES=${ENGINE_NODES:-1}
GPUS=${GPUS:-8}                   # per node
REPLICA_GPUS=${REPLICA_GPUS:-1}   # tensor parallelism of each engine
PORT=${PORT:-8400}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=("${nodes[@]:ENGINE_NODES}")
((${#trainers[@]})) || { echo "Ask for more than $ENGINE_NODES nodes." >&2; exit 1; }
replicas=$((GPUS / REPLICA_GPUS))
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

resolve() { getent ahostsv4 "$1" | awk '$1 !~ /^127\./ && !found++ { print $1 }'; }

# /etc/hosts often gives a node's own name as 127.0.1.1. This node's address is then the one on its way to
# the last node.
address_of() {
    local address
    address=$(resolve "$1") || { echo "Cannot resolve $1." >&2; return 1; }
    [[ $address ]] || address=$(route_field src)
    echo "$address"
}
route_field() {
    ip -4 route get "$(resolve "${nodes[-1]}")" |
        awk -v name="$1" '{ for (i = 1; i < NF; i++) if ($i == name) print $(i + 1) }'
}

wait_for() { # a port, for as long as the job step that should open it lives
    until (: <"/dev/tcp/$1/$2") 2>/dev/null; do
        kill -0 "$3"
        sleep 2
    done
}

master=$(address_of "${nodes[0]}"):$PORT
given_master=() steps=() urls=()
for node in "${nodes[@]:0:ENGINE_NODES}"; do
    host=$(address_of "$node")
    "${srun[@]}" --nodes 1 --ntasks 1 --nodelist "$node" draftsmith capture --serve "$@" "${given_master[@]}" \
        engine.host="$host" engine.port="$PORT" \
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

# A signal to srun itself would kill the trainers at once. The engines serve on until these have saved.
stop_trainers() {
    local step
    step=$(squeue --steps --jobs "$SLURM_JOB_ID" --noheader --format '%i %j' | awk '$2 == "trainers" { print $1 }')
    [[ $step ]] || exit 143
    scancel --signal TERM "$step" || true
}
trap stop_trainers TERM

# Gloo, too, would take a node's own name for its address.
interface=${GLOO_SOCKET_IFNAME:-$(route_field dev)}
GLOO_SOCKET_IFNAME=$interface TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 \
    "${srun[@]}" --job-name trainers --nodes "${#trainers[@]}" --ntasks "${#trainers[@]}" \
    --nodelist "$(IFS=,; echo "${trainers[*]}")" --kill-on-bad-exit \
    torchrun --nnodes "${#trainers[@]}" --nproc-per-node "$GPUS" \
    --rdzv-backend c10d --rdzv-endpoint "${trainers[0]}:$((PORT - 1))" --rdzv-id "$SLURM_JOB_ID" \
    -m draftsmith.train "$@" engine.master="$master" engine.urls="[$(IFS=,; echo "${urls[*]}")]" &
training=$!
while kill -0 "$training" 2>/dev/null; do # a signal cuts `wait` short
    wait "$training" || true
done
wait "$training"
