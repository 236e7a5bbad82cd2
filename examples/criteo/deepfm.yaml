# DeepFM on raw Criteo rows. The workspace has train.txt and test.txt:
#   oarlock run examples/criteo/deepfm.yaml -o workspace=FOLDER
# docs/distributed.md has the overrides that run it in several processes.
workspace: .
mode: [train, infer]

dataset:
- name: train
  data_path: "{workspace}/train.txt"
  format: criteo
  dense_transform: log
  batch_size: 64
- name: test
  data_path: "{workspace}/test.txt"
  format: criteo
  dense_transform: log
  batch_size: 1024

hyper_parameters:
  optimizer:
    class: SGD  # on a few thousand rows, Adam learns rare ids by heart within two epochs
    learning_rate: 0.05  # at twice this, the stale gradients of async make the loss swing
  sparse_feature_number: 1000001
  sparse_feature_dim: 9
  fc_sizes: [128, 32]
  reg: 0.1

phase:
- name: train
  model: deepfm
  dataset_name: train
- name: test
  model: deepfm
  dataset_name: test

runner:
- name: train
  class: train
  phases: [train]
  epochs: 40
  print_interval: 1000
  save_checkpoint_interval: 10
  save_checkpoint_path: "{workspace}/checkpoints"
- name: infer
  class: infer
  phases: [test]
  init_model_path: "{workspace}/checkpoints"
