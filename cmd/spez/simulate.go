package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/internal/fleet"
)

func (a *app) simulateCommand() *cobra.Command {
	var cfg fleet.Config
	cmd := &cobra.Command{
		Use:   "simulate",
		Short: "Write sample traffic from a fleet of devices",
		Long: `Simulate writes the reports of a fleet of devices, one row per device, to the
table ` + fleet.DefaultTable + `, which it creates. It ignores tableName, and writes to a table
that it did not create only if --table names it.

Scenarios:
  steady  the devices report in turn
  bursts  five seconds' worth at once, then silence
  hot     device 0 makes four reports in five
  large   each report carries 100 KB
  faults  5% of reports are hot and 2% broken, for examples/dispatcher`,
		Example: `  spez simulate --devices 1000 --rate 500 --duration 1m
  spez simulate --scenario faults --seed 7`,
		Annotations: map[string]string{runsUntilStopped: ""},
		RunE:        func(cmd *cobra.Command, _ []string) error { return a.simulate(cmd, cfg) },
	}
	f := cmd.Flags()
	f.StringVar(&cfg.Table, "table", "", "write to this table, whoever created it")
	f.StringVar((*string)(&cfg.Scenario), "scenario", string(fleet.Steady), "steady, bursts, hot, large or faults")
	f.IntVar(&cfg.Devices, "devices", 100, "number of devices, and so of rows")
	f.Float64Var(&cfg.Rate, "rate", 100, "reports a second")
	f.DurationVar(&cfg.Duration, "duration", 0, "write this long's worth of reports (default: until stopped)")
	f.IntVar(&cfg.RowsPerCommit, "rows-per-commit", 10, "reports in each transaction")
	f.Uint64Var(&cfg.Seed, "seed", 1, "the same seed gives the same reports")
	return cmd
}

func (a *app) simulate(cmd *cobra.Command, cfg fleet.Config) error {
	cfg.Logger = a.log
	sim, err := fleet.New(cfg)
	if err != nil {
		return usageError{err}
	}
	if err := a.settings.NeedDatabase(); err != nil {
		return err
	}
	client, err := a.clients.Source()
	if err != nil {
		return err
	}
	admin, err := a.clients.Admin()
	if err != nil {
		return err
	}
	if err := sim.Prepare(cmd.Context(), admin, client); err != nil {
		return err
	}
	a.log.Info("writing sample traffic", "table", sim.Table(), "scenario", cfg.Scenario, "rate", cfg.Rate)
	began := time.Now()
	describe := func() string {
		n := sim.Written()
		return fmt.Sprintf("wrote %d reports to %s, %.0f a second", n, sim.Table(), float64(n)/time.Since(began).Seconds())
	}
	stop := a.progress(describe)
	err = sim.Run(cmd.Context(), client)
	stop()
	fmt.Fprintln(cmd.OutOrStdout(), describe())
	return err
}
