"""What a job records so that it can be resumed, and the checks that it is still the same job."""
