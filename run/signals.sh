# shellcheck shell=bash
# By default torchrun dies of SIGUSR1 without passing it on, and kills its ranks 30 seconds after a signal, which can
# be in the middle of a save. As variables, these settings do no harm to a release that does not know them.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
