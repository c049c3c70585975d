//! Sources, the pod planner and executor, volumes, status and the kubelet API.
