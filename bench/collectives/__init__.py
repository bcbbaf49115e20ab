"""The host backend's collectives beside those of Gloo and Open MPI."""
