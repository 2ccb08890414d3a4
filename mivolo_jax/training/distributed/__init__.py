"""Multi-process and multi-device training: collectives, launch, sharding and stopping."""
