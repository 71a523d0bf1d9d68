package speztest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2/pstest"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
	"google.golang.org/api/option"
	gtransport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/spez/spez/internal/child"
)

const (
	spannerEmulatorVar = "SPEZ_SPANNER_EMULATOR"
	pubsubEmulatorVar  = "SPEZ_PUBSUB_EMULATOR"
	cloudInstanceVar   = "SPEZ_TEST_CLOUD_INSTANCE"
)

var (
	errNoSpannerEmulator = errors.New("no Spanner emulator found: run `gcloud components install cloud-spanner-emulator`, or set " + spannerEmulatorVar + " to its emulator_main;\n" +
		"or run `docker run -d -p 127.0.0.1:9010:9010 gcr.io/cloud-spanner-emulator/emulator` and set SPANNER_EMULATOR_HOST=127.0.0.1:9010")
	errNoPubSubEmulator = errors.New("no Pub/Sub emulator found: install Java and run `gcloud components install pubsub-emulator`, or set " + pubsubEmulatorVar + " to its jar")

	spannerReady = regexp.MustCompile(`Server address: \S*:(\d+)\s`)
	pubsubReady  = regexp.MustCompile(`listening on (\d+)\s`)
	instancePath = regexp.MustCompile(`^projects/([^/]+)/instances/([^/]+)$`)

	// runningEmulator is read once, since every Env then overwrites the variable.
	runningEmulator = sync.OnceValue(func() string { return os.Getenv("SPANNER_EMULATOR_HOST") })
)

func (e *Env) startSpanner(ctx context.Context, cfg Config) error {
	if name := os.Getenv(cloudInstanceVar); name != "" {
		return e.useCloudSpanner(ctx, name)
	}
	addr, err := e.spannerEmulator(ctx, cfg)
	if err != nil {
		return err
	}
	conn, err := e.dial(addr)
	if err != nil {
		return err
	}
	instances := instancepb.NewInstanceAdminClient(conn)
	_, err = instances.CreateInstance(ctx, &instancepb.CreateInstanceRequest{
		Parent: "projects/" + e.Project, InstanceId: e.Instance,
		Instance: &instancepb.Instance{Config: "emulator-config", NodeCount: 1},
	})
	if err != nil {
		return fmt.Errorf("create an instance in the Spanner emulator at %s: %w", addr, err)
	}
	if addr == runningEmulator() {
		e.onClose(func() error {
			_, err := instances.DeleteInstance(context.WithoutCancel(ctx), &instancepb.DeleteInstanceRequest{Name: e.instanceName()})
			return err
		})
	}
	e.spanner = newRelay(conn, cfg.Lineage).serve
	return nil
}

// spannerEmulator starts an emulator if one is installed, and otherwise falls
// back on one that is running. It returns the address.
func (e *Env) spannerEmulator(ctx context.Context, cfg Config) (string, error) {
	running := runningEmulator()
	program := findInSDK(spannerEmulatorVar, "bin/cloud_spanner_emulator/emulator_main")
	if program == "" {
		program, _ = exec.LookPath("emulator_main")
	}
	switch {
	case program == "" && running == "":
		return "", errNoSpannerEmulator
	case program == "":
		return running, nil
	}
	args := []string{"--host_port=127.0.0.1:0"}
	if cfg.PartitionLifetime > 0 {
		args = append(args, fmt.Sprintf("--override_change_stream_partition_token_alive_seconds=%.0f", math.Ceil(cfg.PartitionLifetime.Seconds())))
	}
	return e.launch(ctx, spannerReady, program, append(args, cfg.EmulatorFlags...)...)
}

// useCloudSpanner sends Spanner calls to a real instance, with the machine's
// default credentials. Faults and counts work as before.
func (e *Env) useCloudSpanner(ctx context.Context, name string) error {
	ids := instancePath.FindStringSubmatch(name)
	if ids == nil {
		return fmt.Errorf("%s is %q: write it as projects/PROJECT/instances/INSTANCE", cloudInstanceVar, name)
	}
	conn, err := gtransport.Dial(context.WithoutCancel(ctx), option.WithEndpoint("spanner.googleapis.com:443"),
		option.WithScopes(spanner.Scope, spanner.AdminScope))
	if err != nil {
		return fmt.Errorf("connect to %s: %w", name, err)
	}
	e.onClose(conn.Close)
	e.Project, e.Instance, e.cloud, e.spanner = ids[1], ids[2], true, forwardTo(conn)
	return nil
}

func (e *Env) startPubSub(ctx context.Context, cfg Config) error {
	if !cfg.GooglePubSub {
		server := pstest.NewServerWithAddress("127.0.0.1:0")
		e.onClose(server.Close)
		conn, err := e.dial(server.Addr)
		e.pubsub = newBroker(forwardTo(conn)).serve
		return err
	}
	jar := findInSDK(pubsubEmulatorVar, "platform/pubsub-emulator/lib/*.jar")
	java, err := exec.LookPath("java")
	if jar == "" || err != nil {
		return errNoPubSubEmulator
	}
	// Given port 0, this emulator does not say which one it took.
	free, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	_, port, _ := net.SplitHostPort(free.Addr().String())
	_ = free.Close()
	// The first flags make a short-lived JVM start with less CPU.
	addr, err := e.launch(ctx, pubsubReady, java, "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData",
		"-jar", jar, "--host=127.0.0.1", "--port="+port)
	if err != nil {
		return err
	}
	conn, err := e.dial(addr)
	e.pubsub = forwardTo(conn)
	return err
}

// findInSDK returns the file that a variable names, or else the last match of
// pattern in the Cloud SDK that holds gcloud, or else "".
func findInSDK(variable, pattern string) string {
	if file := os.Getenv(variable); file != "" {
		return file
	}
	gcloud, err := exec.LookPath("gcloud")
	if err == nil {
		gcloud, err = filepath.EvalSymlinks(gcloud)
	}
	if err != nil {
		return ""
	}
	files, _ := filepath.Glob(filepath.Join(gcloud, "..", "..", pattern))
	if len(files) == 0 {
		return ""
	}
	return files[len(files)-1]
}

// launch starts a server, and returns its address once it has printed its port.
func (e *Env) launch(ctx context.Context, ready *regexp.Regexp, program string, args ...string) (string, error) {
	out := &child.Output{Limit: 4 << 10}
	cmd := exec.Command(program, args...) //nolint:noctx // It outlives ctx; Close ends it.
	cmd.Stdout, cmd.Stderr = out, out
	p, err := child.Start(cmd)
	if err != nil {
		return "", fmt.Errorf("start the emulator: %w", err)
	}
	e.onClose(func() error { p.Kill(); return nil })
	for tick := time.Tick(5 * time.Millisecond); ; {
		if port := ready.FindStringSubmatch(out.String()); port != nil {
			return "127.0.0.1:" + port[1], nil
		}
		select {
		case <-tick:
		case <-p.Done():
			return "", fmt.Errorf("%s ended as it started (%s): %s", program, cmd.ProcessState, strings.TrimSpace(out.String()))
		case <-ctx.Done():
			return "", fmt.Errorf("wait for %s to start: %w", program, ctx.Err())
		}
	}
}

func (e *Env) dial(addr string) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient("passthrough:///"+addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return nil, fmt.Errorf("connect to the emulator at %s: %w", addr, err)
	}
	e.onClose(conn.Close)
	return conn, nil
}
