# Unlabelled EEG of many people, for finetune_eeg.yaml. With --group, it also learns how people differ.
#   samestep train pretrain --config recipes/pretrain_eeg.yaml --train_data data/unlabelled --group 's(\d+)'
window: 5s
stride: 2.5s
band: [0.5, 40]
batch_size: 32
checkpoint_dir: runs/pretrain
