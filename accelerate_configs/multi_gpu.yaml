# One process per GPU of one machine (DDP). For another count, add --num_processes N to `accelerate launch`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
use_cpu: false
