# shellcheck shell=bash
# srun_and_requeue OUTPUT_DIR COMMAND...
# Runs a trainer as a job step, and requeues the job if a signal made the trainer save and stop. The trainer's marker
# decides: torchrun's exit status is the same after a clean save as after a crash.
srun_and_requeue() {
    local marker=$1/STOPPED status=0
    shift
    rm -f "$marker"
    # Without --kill-on-bad-exit, the other nodes would wait for a dead one until their time-out.
    srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@" || status=$?
    if [[ -e $marker ]]; then
        echo "saved at step $(<"$marker"); requeueing"
        scontrol requeue "$SLURM_JOB_ID"
    else
        return "$status"
    fi
}

# torchrun_and_requeue OUTPUT_DIR RANKS_A_NODE SCRIPT FLAGS...
# The same, under one torchrun on each node of the job.
torchrun_and_requeue() {
    local output=$1 ranks=$2 head address
    shift 2
    head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    address=$(scontrol show node "$head" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    # The port is the job's own, so that two jobs on one head node do not meet. SLURM numbers the nodes, and node 0 is
    # the host. A c10d rendezvous would guess the host from the address, and where that is not the node's own name,
    # none would take the role.
    # shellcheck disable=SC2016 # each node expands it
    srun_and_requeue "$output" bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
        --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
        --master-addr="$address" --master-port=$((20000 + SLURM_JOB_ID % 10000)) -- "$@"
}
