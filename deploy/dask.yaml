# Dask's configuration for scheduler, workers and client alike. DASK_CONFIG names this file.
sbc:
  # These processes run nothing else, so their allocator may be tuned for good.
  tune-allocator: true
distributed:
  admin:
    # By default the last 1,000 messages to each worker are kept, tasks and all.
    low-level-log-length: 10
  comm:
    require-encryption: true
    default-scheme: tls
    # A container has its own role's folder from make-certificates at /etc/dask-sbc/tls.
    tls:
      ca-file: /etc/dask-sbc/tls/ca.pem
      scheduler: {cert: /etc/dask-sbc/tls/cert.pem, key: /etc/dask-sbc/tls/key.pem}
      worker: {cert: /etc/dask-sbc/tls/cert.pem, key: /etc/dask-sbc/tls/key.pem}
      client: {cert: /etc/dask-sbc/tls/cert.pem, key: /etc/dask-sbc/tls/key.pem}
  scheduler:
    preload: [dask_sbc.cluster.dashboard]
  worker:
    # The profiler's sys._current_frames() can deadlock a worker under Python 3.11.7.
    profile: {enabled: false}
