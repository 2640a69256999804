#!/bin/bash
# Run the driver itself as a job, from an environment that has tevol:
#
#     sbatch driver.sbatch sweep.toml sweep.zarr --cluster slurm.toml
#
# The arguments are those of `tevol run`. Without --cluster, the workers use this job's own cores.
# A requeued job resumes, and the job requeues itself shortly before its time is up.
#SBATCH --job-name=tevol-driver
#SBATCH --time=12:00:00
#SBATCH --cpus-per-task=1
#SBATCH --mem=2G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# The workers' jobs must not inherit this job's request for memory.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU
tevol run "$@" &
driver=$!

# tevol cancels its workers' jobs when it gets SIGTERM.
trap 'kill -TERM "$driver"; wait "$driver"; scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill -TERM "$driver"; wait "$driver"' TERM
wait "$driver"
