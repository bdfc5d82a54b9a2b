# Unlabelled EEG of many people, for finetune_eeg.yaml. Most of the gain needs --group.
#   samestep train pretrain --config recipes/pretrain_eeg.yaml --train_data data/unlabelled --group 's(\d+)'
window: 5s
stride: 2.5s
band: [0.5, 40]
batch_size: 32
checkpoint_dir: runs/pretrain
