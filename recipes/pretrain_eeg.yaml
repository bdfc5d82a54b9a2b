# A starting point for a few hours of EEG at about 256 Hz. finetune_eeg.yaml goes on from it.
#   samestep train pretrain --config recipes/pretrain_eeg.yaml --train_data data/unlabelled
window: 1000
stride: 250
patch: 16  # a sixteenth of the fine-tuning window, not of this one
batch_size: 32
max_epoch: 20
checkpoint_dir: runs/pretrain
