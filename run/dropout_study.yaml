# The dropout study as an Amulet grid: amlt run run/dropout_study.yaml
# This file has not been submitted to Amulet itself; the scripts that it starts are tested with MPI's variables.
description: GPT-2 with no, random and adversarial dropout

target:
  service: sing
  name: $AMLT_TARGET
  workspace_name: $AMLT_WORKSPACE

environment:
  image: $AMLT_IMAGE # any image with Python 3.10 or later; the job installs its own torch

code:
  local_dir: $CONFIG_DIR/..

storage:
  study:
    storage_account_name: $STORAGE_ACCOUNT
    container_name: $STORAGE_CONTAINER
    mount_dir: /mnt/study

search:
  type: grid
  max_trials: 3
  params:
    - name: variant
      values: [without_dropout, with_dropout, with_agd]
  job_template:
    name: gpt2_{variant}
    sku: G4 # 2xG4 for two nodes
    mpi: true
    process_count_per_node: 1 # torchrun starts the node's ranks
    preemptible: true
    submit_args:
      env:
        DATA_DIR: /mnt/study/data
        OUTPUT_BASE: /mnt/study/runs
    command:
      - unset OMPI_COMM_WORLD_LOCAL_RANK
      - source run/setup.sh
      - bash run/train_{variant}.sh --resume # after a pre-emption the same line runs again
