apiVersion: v2
name: fleetctl
description: What a fleet of GPUs and TPUs costs, where it wastes money and power, and what to move
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.24.0-0"
