"""The loops that act on the cluster. All but `certificates` run on the leader alone."""
