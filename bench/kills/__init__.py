"""What kills cost a job, beside the peers."""
