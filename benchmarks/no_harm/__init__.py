"""The guard on `fit`'s default: on no task may it lose to the same network trained plainly."""
