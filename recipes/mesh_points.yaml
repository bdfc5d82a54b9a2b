# A 0.2M-parameter model that makes low-poly meshes of point clouds, from about a thousand meshes, on a CPU.
#   samestep train mesh --config recipes/mesh_points.yaml --train_data data/kenney_meshes --max_faces 200
condition: points
points: 4096
point_noise: 0.01
procedural: 0.3
width: 96
layers: 2
heads: 2
max_faces: 200

batch_size: 4
max_epoch: 4
base_lr: 4.0e-3
warm_lr_iters: 50
weight_decay: 0.05

eval_every_iteration: 600
sheet_samples: 6
save_every_epochs: 1
log_every: 50
