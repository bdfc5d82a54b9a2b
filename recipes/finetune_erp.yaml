# Evoked responses, such as the P300: an epoch after each event, whose class is the event's.
#   samestep train finetune --config recipes/finetune_erp.yaml --train_data data/day1 --test_data data/day2
events: Marker  # the column that LSL recorders write. Give --events for another, a trigger channel or `annotations`.
event_window: [0, 0.8]
band: [1, 30]
features: [evoked, waveform]  # those of the ongoing rhythms would learn the day and not the response
landmarks: 2048
class_weights: [balanced]  # targets are rare
val_fraction: 0  # the heads are weighed on held-out recordings as it is
