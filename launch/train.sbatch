#!/usr/bin/env bash
# popshift on any number of Slurm nodes. Submit it from an environment in which popshift is installed, or name a
# container that has it:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/train.sbatch data=dataset out=runs/a
#   sbatch --gpus-per-node=8 launch/train.sbatch recommend run=runs/a out=lists.parquet
#   sbatch --gpus-per-node=8 launch/train.sbatch backtest data=s3://bucket/log out=s3://bucket/backtest
#   METHODS="invcf tide" SEEDS="0 1 2" sbatch --array=0-5 launch/train.sbatch data=dataset out=runs/grid
#   CONTAINER="apptainer exec --nv popshift.sif" sbatch --gpus-per-node=8 launch/train.sbatch data=dataset
#
# It takes whole nodes. To share them, add --exclusive=oversubscribe --cpus-per-task=N --mem=SIZE.
# A plain --oversubscribe is refused beside the --exclusive below, from Slurm 23.02 on.
# RANKS_PER_NODE (the node's GPUs, or 1), RESTARTS (2), REQUEUES (100), SRUN_OPTIONS, MASTER_ADDR and MASTER_PORT may be
# set. See docs/cluster.md.
#
#SBATCH --job-name=popshift
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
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
    local stopped='' agent='' container copier status
    read -ra container <<<"${CONTAINER:-}"
    # Where Slurm hides its nodes from users, each still knows the address from which srun reached it.
    local address=${MASTER_ADDR:-$SLURM_LAUNCH_NODE_IPADDR}
    trap 'stopped=1; [[ -n $agent ]] && kill -USR1 "$agent" 2>/dev/null' USR1
    trap 'stopped=1; [[ -n $agent ]] && kill -TERM "$agent" 2>/dev/null' TERM
    # Repeated signals make torchrun leave while its ranks still save. This pipe closes only with the last of them.
    exec 3> >(trap '' USR1 TERM && exec cat)
    copier=$!
    # The ranks may take as long to save as Slurm lets them.
    "${container[@]}" torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
        --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
        --master-addr="$address" --master-port="$MASTER_PORT" --max-restarts=0 \
        --signals-to-handle=SIGTERM,SIGUSR1,SIGINT,SIGHUP,SIGQUIT --shutdown-timeout=3600 \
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
        train:out=* | tune:out=* | backtest:out=* | *:run=*) arguments[place]=${option%/}/$name ;;
        *:out=*)
            folder=out=
            [[ $option == */* ]] && folder=${option%/*}/
            arguments[place]=$folder$name-${option#"$folder"}
            ;;
        esac
    done
    [[ ${arguments[0]} =~ ^(train|tune|backtest)$ ]] && arguments+=("${chosen[@]}")
}

# One of squeue's fields for this job. For the first ID of an array, squeue lists every task.
job_field() {
    SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format="%A $1" | sed -n "s/^$SLURM_JOB_ID //p"
}

# Jobs that share a node start from different ports. All lie below those that the kernel hands out.
free_port() {
    local offset=$((SLURM_JOB_ID % 10000))
    while grep -qs ":$(printf %04X $((20000 + offset))) " /proc/net/tcp /proc/net/tcp6; do
        offset=$(((offset + 1009) % 10000))
    done
    echo $((20000 + offset))
}

# Copies the step's output. Slurm's warning is fixed on submission, so when the ranks say that they need a longer one,
# this sends it.
relay_and_warn() {
    local line status warning=0 limit
    trap '' USR1 TERM
    limit=$(job_field %e)
    while true; do
        IFS= read -r -t 1 line
        status=$?
        if ((status == 0)); then printf '%s\n' "$line"; else printf '%s' "$line"; fi
        ((status == 0 || status > 128)) || return
        [[ $limit =~ ^[0-9]+$ && $line =~ ^Stopping\ needs\ a\ warning\ of\ ([0-9]+) ]] && warning=${BASH_REMATCH[1]}
        ((warning)) && (($(date +%s) + warning >= limit)) && kill -USR1 $$ && warning=0
    done
}

run_step() {
    local options relay port=${MASTER_PORT:-$(free_port)} status
    read -ra options <<<"${SRUN_OPTIONS:-}"
    echo "popshift ${arguments[0]} on $SLURM_JOB_NODELIST, meeting at ${MASTER_ADDR:-$first_node}:$port"
    exec 4> >(relay_and_warn)
    relay=$!
    MASTER_PORT=$port srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        "${options[@]}" bash -c "$(declare -f wait_for run_node); run_node \"\$@\"" popshift "${arguments[@]}" >&4 &
    step=$!
    exec 4>&-
    [[ -n $signalled ]] && kill -USR1 "$step"
    wait_for "$step"
    status=$? step=''
    wait_for "$relay"
    return "$status"
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this script with sbatch"
[[ -n ${CONTAINER:-} || ${SRUN_OPTIONS:-} == *--container* ]] || command -v torchrun >/dev/null ||
    fail "torchrun is not on the PATH; activate popshift's environment or set CONTAINER, then submit"
arguments=("$@")
[[ $# == 0 || $1 == *=* ]] && arguments=(train "$@")
[[ -n ${SLURM_ARRAY_TASK_ID:-} ]] && specialise

# This script runs on the first node.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
: "${MASTER_ADDR:=$(sinfo --all --noheader --Node --nodes="$first_node" --format=%o 2>/dev/null | head -n 1)}"
export MASTER_ADDR STOPPED FAILED

# All nodes restart together. torchrun's agents restart each for itself, so that one failure can cost each several.
restarts=0
while [[ -z $signalled ]]; do
    run_step && exit 0
    (($? == STOPPED)) || [[ -n $signalled ]] && break
    ((restarts++ < ${RESTARTS:-2})) && [[ $(job_field %T) == RUNNING ]] || exit 1
    echo "Restart $restarts of ${RESTARTS:-2}."
    # So that overwrite=true keeps what this job has already finished.
    export POPSHIFT_RESTART_COUNT=$restarts
done

# A job that was cancelled, or that Slurm is itself requeueing, is no longer running.
if [[ $(job_field %T) == RUNNING ]]; then
    ((${SLURM_RESTART_COUNT:-0} < ${REQUEUES:-100})) || fail "requeued ${REQUEUES:-100} times already; submit it again"
    echo "Requeueing job $SLURM_JOB_ID."
    # For the first ID of an array, scontrol would requeue every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit 1
