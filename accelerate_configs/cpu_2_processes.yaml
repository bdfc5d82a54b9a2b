# Two real processes on the CPU, joined by gloo.
# MULTI_GPU only makes the launcher use torchrun; with MULTI_CPU or --cpu it would start one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"  # hides any GPU; the launcher insists on two entries
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
use_cpu: false
