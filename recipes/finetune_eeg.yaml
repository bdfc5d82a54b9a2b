# States that last, such as rest and work, in people whom the model has not seen.
#   samestep train finetune --config recipes/finetune_eeg.yaml --train_data data/labelled --group 's(\d+)' --folds 6
# After pretrain_eeg.yaml, add --pretrained_weights runs/pretrain.
window: 5s
band: [0.5, 40]  # below the mains, or a model can learn the room and the electrodes' contact
class_weights: [balanced]
val_fraction: 0  # people are scarce, and the heads are weighed on held-out ones as it is
