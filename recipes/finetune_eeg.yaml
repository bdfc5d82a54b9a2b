# A starting point for a few labelled EEG recordings at about 256 Hz, after pretrain_eeg.yaml.
#   samestep train finetune --config recipes/finetune_eeg.yaml --train_data data/labelled --group 's(\d+)'
pretrained_weights: runs/pretrain
window: 250
stride: 125
freeze_steps: 100
class_weights: [balanced]
val_fraction: 0.2
