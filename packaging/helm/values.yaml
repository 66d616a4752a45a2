image:
  # The repository of the image built from the Dockerfile.
  repository: smtp-pacer
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each relay has its own volume. More than one replica needs shared.url, so that they share one quota.
replicas: 1

# The keys of [[upstream]]. It needs a provider or an address.
upstream: {}
#  provider: bird
#  limits: ["100/1m"]

# The name of an existing Secret. Each of its keys becomes a file in secrets/, which any *_file setting can name.
# The key named `password` is the upstream's password or API key, unless `upstream` names another.
existingSecret: ""
# Alternatively, the password itself, which the chart stores in a Secret.
password: ""

# The keys of [[listen]], except `address`. With neither `networks` nor logins,
# any private address may send, and the NetworkPolicy decides which pods can.
listen: {}
#  logins_file: secrets/logins
#  plaintext_networks: ["10.0.0.0/8"]

# The keys of [shared].
shared: {}
#  url: redis://redis:6379
#  password_file: secrets/redis

# Any other settings and tables, as in the configuration file.
config:
  log_format: json

service:
  port: 2525

networkPolicy:
  enabled: true
  # The peers that may send. By default, every pod in this namespace.
  from:
    - podSelector: {}

metrics:
  enabled: false
  # The keys of [metrics], except `address`.
  settings: {}
  # The peers that may connect to the metrics port.
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # Creates a PodMonitor for the Prometheus Operator. Otherwise the pods get prometheus.io annotations.
  podMonitor:
    enabled: false
    labels: {}

storage:
  size: 2Gi
  # Defaults to the cluster's default storage class.
  className: ""

drain:
  # With more than one replica, the timeout for a terminating pod to drain its queue.
  seconds: 300

resources:
  requests:
    cpu: 20m
    memory: 64Mi

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
