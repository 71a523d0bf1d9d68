package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/spf13/cobra"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/setup"
	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/speztest"
)

func (a *app) devCommand() *cobra.Command {
	var (
		cfg        speztest.Config
		ddlFile    string
		postgreSQL bool
	)
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a local Spanner, Pub/Sub, Cloud Storage and Kafka",
		Long: `Runs a local Spanner, Pub/Sub, Cloud Storage and Kafka until stopped, and prints
the variables that point Spez and other clients at them. The database has the
example table, or the schema of --ddl. Nothing is kept after a stop.`,
		Example: `  rm -f dev.env; spez dev > dev.env &
  until [ -s dev.env ]; do sleep 0.2; done
  source dev.env && spez setup && spez run

  spez dev --ddl schema.sql --db-name orders --port 9400`,
		Annotations: map[string]string{runsUntilStopped: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cfg.Port < 0 || cfg.Port > 65534 {
				return &config.Error{Problems: []string{"--port must be from 1 to 65534, or 0 for a free one"}}
			}
			if postgreSQL {
				cfg.Dialect = databasepb.DatabaseDialect_POSTGRESQL
			}
			return a.dev(cmd, cfg, ddlFile)
		},
	}
	cmd.Flags().StringVar(&ddlFile, "ddl", "", "`FILE` of schema statements, with semicolons between")
	cmd.Flags().BoolVar(&postgreSQL, "postgresql", false, "use the PostgreSQL dialect")
	cmd.Flags().IntVar(&cfg.Port, "port", 0, "serve Spanner and Pub/Sub on this `PORT` and Storage on the next, not on free ones")
	cmd.Flags().BoolVar(&cfg.GooglePubSub, "google-pubsub", false, "use Google's Pub/Sub emulator, which needs Java")
	return cmd
}

func (a *app) dev(cmd *cobra.Command, cfg speztest.Config, ddlFile string) (err error) {
	ctx, s := cmd.Context(), a.settings
	cfg.Project, cfg.Instance, cfg.Database = cmp.Or(s.ProjectID, "spez-dev"), cmp.Or(s.InstanceName, "local"), cmp.Or(s.DBName, "spez")
	settings := []string{"SPEZ_PROJECT_ID=" + cfg.Project, "SPEZ_INSTANCE_NAME=" + cfg.Instance, "SPEZ_DB_NAME=" + cfg.Database}
	if ddlFile == "" {
		cfg.DDL = []string{setup.SampleTable(dialect.Dialect(cfg.Dialect), setup.SampleName, s.Defaults.TimestampColumn)}
		settings = append(settings, "SPEZ_TABLE_NAME="+setup.SampleName)
	} else if cfg.DDL, err = readDDL(ddlFile); err != nil {
		return err
	}
	env, err := speztest.Start(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, env.Close()) }()

	kafka, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.DefaultNumPartitions(3))
	if err != nil {
		return err
	}
	defer kafka.Close()
	settings = append(settings, "KAFKA_BROKERS="+kafka.ListenAddrs()[0])

	var lines strings.Builder
	for _, pair := range append(env.Environ(), settings...) {
		// The stand-in for the metadata server is for tests. In a shell it would mislead other tools.
		if !strings.HasPrefix(pair, "GCE_METADATA_HOST=") {
			fmt.Fprintln(&lines, "export", pair)
		}
	}
	if _, err := fmt.Fprint(cmd.OutOrStdout(), lines.String()); err != nil {
		return err
	}
	a.log.Info("the local stack is running; set those variables in another shell, and stop it with Ctrl-C")
	<-ctx.Done()
	return nil
}

func readDDL(name string) ([]string, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	statements, err := ddl.Read(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return statements, nil
}
