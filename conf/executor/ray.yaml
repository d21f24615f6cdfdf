name: ray
address: null  # host:port of a cluster's head, or auto; null starts Ray on this machine alone
workers: null  # null: as many as the GPUs allow; without GPUs, one for every four cores
gpus_per_worker: 1  # more than one spreads the model over them
