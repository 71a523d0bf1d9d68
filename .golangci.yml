version: "2"
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    # Imports run one way: see the map in CONTRIBUTING.md. A pkg covers the packages below it too.
    depguard:
      rules:
        # Their tests are held to it too.
        leaves:
          files: ["${base-path}/internal/**", "${base-path}/event/**"]
          deny:
            - {pkg: github.com/spez/spez/poller, desc: a leaf imports no library}
            - {pkg: github.com/spez/spez/queue, desc: a leaf imports no library}
            - {pkg: github.com/spez/spez/consumer, desc: a leaf imports no library}
            - {pkg: github.com/spez/spez/archiver, desc: a leaf imports no library}
            - {pkg: github.com/spez/spez/speztest, desc: a leaf imports no library}
        event:
          files: ["${base-path}/event/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez, desc: event imports nothing of Spez}
        avro:
          files: ["${base-path}/avro/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/internal, desc: avro imports only event}
            - {pkg: github.com/spez/spez/poller, desc: avro imports only event}
            - {pkg: github.com/spez/spez/queue, desc: avro imports only event}
            - {pkg: github.com/spez/spez/consumer, desc: avro imports only event}
            - {pkg: github.com/spez/spez/archiver, desc: avro imports only event}
        queue:
          files: ["${base-path}/queue/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller, desc: it builds on queue}
            - {pkg: github.com/spez/spez/consumer, desc: it builds on queue}
            - {pkg: github.com/spez/spez/archiver, desc: it builds on queue}
            - {pkg: cloud.google.com/go/pubsub, desc: queue links only Spanner}
            - {pkg: cloud.google.com/go/storage, desc: queue links only Spanner}
        # A message travels down once: find, decide, claim, handle, settle.
        queue-parts:
          files: ["${base-path}/queue/internal/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/queue$, desc: a part is handed what it needs}
            - {pkg: github.com/spez/spez/queue/internal/run, desc: it builds on the other parts}
            - {pkg: github.com/spez/spez/queue/internal/cron, desc: only package queue knows schedules}
        queue-pure:
          files: ["${base-path}/queue/internal/{claim,cron}/**", "!$test"]
          deny:
            - {pkg: cloud.google.com, desc: decisions are apart from I/O}
            - {pkg: github.com/spez/spez, desc: it stands alone}
        poller:
          files: ["${base-path}/poller/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/consumer, desc: it builds on poller}
            - {pkg: github.com/spez/spez/archiver, desc: it builds on poller}
        poller-core:
          files: ["${base-path}/poller/*.go", "${base-path}/poller/internal/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/queue, desc: the core knows no destination}
            - {pkg: github.com/spez/spez/poller/pubsubsink, desc: the core knows no destination}
            - {pkg: github.com/spez/spez/poller/queuesink, desc: the core knows no destination}
            - {pkg: cloud.google.com/go/pubsub, desc: the core knows no destination}
            - {pkg: github.com/jackc, desc: the core knows no destination}
            - {pkg: github.com/twmb, desc: the core knows no destination}
            - {pkg: cel.dev, desc: only the command compiles expressions}
        # A row travels from replica and capture to scan or stream, tableplan and delivery, and never back.
        poller-parts:
          files: ["${base-path}/poller/internal/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller$, desc: a part is handed what it needs}
        poller-replica:
          files: ["${base-path}/poller/internal/replica/**", "${base-path}/poller/internal/{state,store}/**", "!$test"]
          list-mode: lax
          allow: [github.com/spez/spez/poller/internal/state, github.com/spez/spez/poller/internal/store, github.com/spez/spez/poller/internal/problem]
          deny:
            - {pkg: github.com/spez/spez/poller/internal, desc: it knows no tables or rows}
            - {pkg: github.com/spez/spez/internal/delivery, desc: it knows no sinks}
        poller-state:
          files: ["${base-path}/poller/internal/state/**", "!$test"]
          deny:
            - {pkg: cloud.google.com, desc: decisions are apart from I/O}
            - {pkg: github.com/spez/spez/poller/internal/store, desc: decisions are apart from I/O}
        poller-readers:
          files: ["${base-path}/poller/internal/{scan,stream,document,reading,tableplan,catalog}/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller/internal/replica, desc: a reader knows no leases}
            - {pkg: github.com/spez/spez/poller/internal/store, desc: a reader stores nothing}
            - {pkg: github.com/spez/spez/poller/internal/capture, desc: it builds on the readers}
            - {pkg: github.com/spez/spez/poller/internal/monitor, desc: it builds on the readers}
            - {pkg: github.com/spez/spez/poller/internal/scan, desc: a reader knows no other}
            - {pkg: github.com/spez/spez/poller/internal/stream, desc: a reader knows no other}
        poller-copying:
          files: ["${base-path}/poller/internal/copying/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller/internal/capture, desc: it builds on copying}
            - {pkg: github.com/spez/spez/poller/internal/replica, desc: a copy knows no leases}
            - {pkg: github.com/spez/spez/poller/internal/scan, desc: a copy knows no readers}
            - {pkg: github.com/spez/spez/poller/internal/reading, desc: a copy knows no readers}
        copysink:
          files: ["${base-path}/poller/copysink/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller, desc: the poller builds on it}
        poller-tableplan:
          files: ["${base-path}/poller/internal/{tableplan,catalog}/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller/internal/state, desc: a plan knows no positions}
        consumer:
          files: ["${base-path}/consumer/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller, desc: a consumer needs only events}
            - {pkg: github.com/spez/spez/archiver, desc: a consumer needs only events}
        archiver:
          files: ["${base-path}/archiver/**", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/consumer, desc: the archiver has a receiver of its own}
        speztest:
          files: ["${base-path}/speztest/*.go", "!$test"]
          deny:
            - {pkg: github.com/spez/spez/poller, desc: its tests import speztest}
            - {pkg: github.com/spez/spez/queue, desc: its tests import speztest}
            - {pkg: github.com/spez/spez/consumer, desc: its tests import speztest}
            - {pkg: github.com/spez/spez/archiver, desc: its tests import speztest}
        # Only the command, for demo and dev, and the examples run the local stack.
        test-helpers:
          files: ["!${base-path}/internal/{pg,search}test/**", "$all", "!$test", "!${base-path}/cmd/**", "!${base-path}/examples/**", "!${base-path}/speztest/**", "!${base-path}/internal/benchkit/**", "!${base-path}/bench/**"]
          deny:
            - {pkg: github.com/spez/spez/speztest, desc: it is for tests}
            - {pkg: github.com/spez/spez/internal/proctest, desc: it is for tests}
            - {pkg: github.com/spez/spez/internal/benchkit, desc: it is for tests}
        browser:
          files: ["!${base-path}/cmd/spez/internal/browsertest/**", "$all", "!$test"]
          deny:
            - {pkg: github.com/chromedp, desc: it is for tests}
            - {pkg: github.com/spez/spez/cmd/spez/internal/browsertest, desc: it is for tests}
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,*testing.B,testing.TB"}]
        - name: error-naming
        - name: indent-error-flow
        - name: receiver-naming
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
