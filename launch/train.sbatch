#!/usr/bin/env bash
# popshift on any number of Slurm nodes. Submit it from an environment in which popshift is installed:
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --time=4:00:00 launch/train.sbatch data=dataset out=runs/a
#   sbatch --gpus-per-node=8 launch/train.sbatch recommend run=runs/a out=lists.parquet
#   METHODS="invcf tide" SEEDS="0 1 2" sbatch --array=0-5 launch/train.sbatch data=dataset out=runs/grid
#
# RANKS_PER_NODE (the node's GPUs, or 1), RESTARTS (2), REQUEUES (100), MASTER_ADDR and MASTER_PORT may be set.
# See docs/cluster.md.
#
#SBATCH --job-name=popshift
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

set -uo pipefail

# Until the step starts there is nothing to save, so a signal is only noted.
signalled='' step=''
trap 'signalled=1; [[ -n $step ]] && kill -USR1 "$step"' USR1 TERM

# What a node exits with. srun returns the highest, so a node's own failure is never taken for a signal.
STOPPED=138 FAILED=200

fail() {
    echo "popshift: $1" >&2
    exit 1
}

# A trapped signal ends `wait` early.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1"; done
    wait "$1"
}

# shellcheck disable=SC2317  # srun runs it, on each node.
run_node() {
    local stopped='' agent='' copier status
    trap 'stopped=1; [[ -n $agent ]] && kill -USR1 "$agent" 2>/dev/null' USR1
    trap 'stopped=1; [[ -n $agent ]] && kill -TERM "$agent" 2>/dev/null' TERM
    # Repeated signals make torchrun leave while its ranks still save. This pipe closes only with the last of them.
    exec 3> >(trap '' USR1 TERM && exec cat)
    copier=$!
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
        --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" --max-restarts="${RESTARTS:-2}" \
        --signals-to-handle=SIGTERM,SIGUSR1,SIGINT,SIGHUP,SIGQUIT --shutdown-timeout=150 \
        -m distrib "$@" >&3 &
    agent=$!
    exec 3>&-
    [[ -n $stopped ]] && kill -TERM "$agent"
    wait_for "$agent"
    status=$?
    wait_for "$copier"
    ((status == 0)) && return 0
    [[ -n $stopped ]] && return "$STOPPED"
    return "$FAILED"
}

# Gives an array's task its method and seed, and a run and an output of its own.
specialise() {
    local methods seeds chosen=() name='' task=$SLURM_ARRAY_TASK_ID place option folder
    read -ra methods <<<"${METHODS:-}"
    read -ra seeds <<<"${SEEDS:-}"
    if ((${#methods[@]} + ${#seeds[@]} == 0)); then
        seeds=("$task") task=0
    fi
    local num_methods=$((${#methods[@]} ? ${#methods[@]} : 1)) num_seeds=$((${#seeds[@]} ? ${#seeds[@]} : 1))
    ((task < num_methods * num_seeds)) || fail "METHODS and SEEDS make --array=0-$((num_methods * num_seeds - 1))"
    if ((${#methods[@]})); then
        name=${methods[task / num_seeds]}
        chosen+=("method=$name")
    fi
    if ((${#seeds[@]})); then
        name+=${name:+-}seed${seeds[task % num_seeds]}
        chosen+=("seed=${seeds[task % num_seeds]}")
    fi
    for place in "${!arguments[@]}"; do
        option=${arguments[place]}
        [[ " ${chosen[*]}" == *" ${option%%=*}="* ]] && fail "the array sets ${option%%=*}=, so leave out $option"
        case ${arguments[0]}:$option in
        train:out=* | *:run=*) arguments[place]=${option%/}/$name ;;
        *:out=*)
            folder=out=
            [[ $option == */* ]] && folder=${option%/*}/
            arguments[place]=$folder$name-${option#"$folder"}
            ;;
        esac
    done
    [[ ${arguments[0]} == train ]] && arguments+=("${chosen[@]}")
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this script with sbatch"
command -v torchrun >/dev/null || fail "torchrun is not on the PATH; activate popshift's environment, then submit"
arguments=("$@")
[[ $# == 0 || $1 == *=* ]] && arguments=(train "$@")
[[ -n ${SLURM_ARRAY_TASK_ID:-} ]] && specialise

# This script runs on the first node. The kernel picks the port, so jobs that share that node do not collide.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
: "${MASTER_ADDR:=$(sinfo --all --noheader --Node --nodes="$first_node" --format=%o | head -n 1)}"
: "${MASTER_PORT:=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')}"
export MASTER_ADDR MASTER_PORT STOPPED FAILED

status=$STOPPED
if [[ -z $signalled ]]; then
    echo "popshift ${arguments[0]} on $SLURM_JOB_NODELIST, meeting at $MASTER_ADDR:$MASTER_PORT"
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        bash -c "$(declare -f wait_for run_node); run_node \"\$@\"" popshift "${arguments[@]}" &
    step=$!
    [[ -n $signalled ]] && kill -USR1 "$step"
    wait_for "$step"
    status=$?
fi
((status == 0)) && exit 0

# A job that was cancelled, or that Slurm is itself requeueing, is no longer running.
if [[ -n $signalled || $status == "$STOPPED" ]] &&
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%A %T') == *"$SLURM_JOB_ID RUNNING"* ]]; then
    ((${SLURM_RESTART_COUNT:-0} < ${REQUEUES:-100})) || fail "requeued ${REQUEUES:-100} times already; submit it again"
    echo "Requeueing job $SLURM_JOB_ID."
    # For the first ID of an array, scontrol would requeue every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit 1
