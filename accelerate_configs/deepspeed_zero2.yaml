# Gradients and optimizer state are sharded. Needs `pip install deepspeed`. For another count, add --num_processes N.
# Gradient accumulation and clipping come from the script's options, not from here.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
num_machines: 1
num_processes: 2
use_cpu: false
