# A cluster on one machine. See docs/deploy.md.
name: dask-sbc

x-common: &common
  image: dask-sbc:local
  pull_policy: never
  user: ${SBC_USER:?set it to the uid:gid that owns tls/ and the data}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-data: &data ${SBC_DATA:?set it to the folder of footage and results}:/data

services:
  scheduler:
    <<: *common
    command: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
    # The dashboard has no login, so it is published on this machine's loopback only.
    ports: ["127.0.0.1:8787:8787"]
    volumes: ["./tls/scheduler:/etc/dask-sbc/tls:ro"]
    restart: unless-stopped

  worker:
    <<: *common
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --memory-limit 2GiB
      --no-dashboard --dashboard-address 127.0.0.1:0
    volumes: ["./tls/worker:/etc/dask-sbc/tls:ro", *data]
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: ${SBC_WORKERS:-2}

  client: &client
    <<: *common
    profiles: [client]
    entrypoint: [dask-sbc]
    command: [--help]
    working_dir: /data
    environment:
      DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
    volumes: ["./tls/client:/etc/dask-sbc/tls:ro", *data]
    depends_on: [worker]

  nightly:
    <<: *client
    entrypoint: [dask-sbc-nightly]
    command: []
    environment:
      DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
      SBC_SOURCES: footage
      SBC_REFERENCE: references
      SBC_RESULTS: results
      SBC_KEEP: ${SBC_KEEP-30d}
      SBC_NOTIFY: ${SBC_NOTIFY:-}
      SBC_NAME_TIME: ${SBC_NAME_TIME:-}
      SBC_TIME_ZONE: ${SBC_TIME_ZONE:-}
