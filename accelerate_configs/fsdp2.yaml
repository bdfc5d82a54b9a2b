# Parameters, gradients and optimizer state are sharded, a block at a time. For another count, add --num_processes N.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
num_machines: 1
num_processes: 2
use_cpu: false
