package speztest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/pubsub/v2/pstest"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
	"google.golang.org/api/option"
	gtransport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/child"
)

const (
	spannerEmulatorVar = "SPEZ_SPANNER_EMULATOR"
	pubsubEmulatorVar  = "SPEZ_PUBSUB_EMULATOR"
	cloudInstanceVar   = "SPEZ_TEST_CLOUD_INSTANCE"
	endpointVar        = "SPEZ_TEST_SPANNER_ENDPOINT"

	// omniInstance is the one instance that Spanner Omni has.
	omniInstance = "projects/default/instances/default"

	// emulatorVersion is the Spanner emulator that the tests are known to pass on.
	emulatorVersion = "1.5.28"
	// startTimeout bounds each step of a start, other than fetching the emulator.
	startTimeout = 2 * time.Minute
)

var (
	errNoPubSubEmulator = errors.New("no Pub/Sub emulator found: install Java and run `gcloud components install pubsub-emulator`, or set " + pubsubEmulatorVar + " to its jar")

	spannerReady   = regexp.MustCompile(`Server address: \S*:(\d+)\s`)
	pubsubReady    = regexp.MustCompile(`listening on (\d+)\s`)
	missingLibrary = regexp.MustCompile(`GLIBC\S* not found|error while loading shared libraries`)
	instancePath   = regexp.MustCompile(`^projects/([^/]+)/instances/([^/]+)$`)

	// runningEmulator is read once, since every Env then overwrites the variable.
	runningEmulator = sync.OnceValue(func() string { return os.Getenv("SPANNER_EMULATOR_HOST") })
)

func (e *Env) startSpanner(ctx context.Context, cfg Config) error {
	if name, endpoint := os.Getenv(cloudInstanceVar), os.Getenv(endpointVar); name != "" || endpoint != "" {
		return e.useRealSpanner(ctx, cmp.Or(name, omniInstance), endpoint)
	}
	addr, err := e.spannerEmulator(ctx, cfg)
	if err != nil {
		return err
	}
	conn, err := e.dial(addr)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	instances := instancepb.NewInstanceAdminClient(conn)
	_, err = instances.CreateInstance(ctx, &instancepb.CreateInstanceRequest{
		Parent: "projects/" + e.Project, InstanceId: e.Instance,
		Instance: &instancepb.Instance{Config: "emulator-config", NodeCount: 1},
	}, grpc.WaitForReady(addr != runningEmulator())) // a container's port may open a moment late
	switch code := status.Code(err); {
	case code == codes.Unavailable && addr == runningEmulator():
		return fmt.Errorf("no Spanner emulator answers at %s, which SPANNER_EMULATOR_HOST names: start it, or unset that and Spez fetches one", addr)
	case code == codes.AlreadyExists:
		return fmt.Errorf("the Spanner emulator at %s already has %s, from a stack that runs or was killed: choose another project, or restart the emulator", addr, e.instanceName())
	case err != nil:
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

// emulatorAdvice says how else to get the Spanner emulator.
const emulatorAdvice = "Let Spez fetch it (" + emulatorURLVar + " can name a mirror), which outside Linux on x86-64 " +
	"takes Docker or Podman; or name one in " + spannerEmulatorVar + " or SPANNER_EMULATOR_HOST. See docs/testing.md."

// spannerEmulator returns the address of an emulator. It starts one that is installed, or else
// takes one that is running, or else fetches one.
func (e *Env) spannerEmulator(ctx context.Context, cfg Config) (string, error) {
	flags := cfg.emulatorFlags()
	start := func(program string) (string, error) {
		return e.launch(ctx, spannerReady, program, append([]string{"--host_port=127.0.0.1:0"}, flags...)...)
	}
	if program := os.Getenv(spannerEmulatorVar); program != "" {
		addr, err := start(program)
		if err != nil {
			err = fmt.Errorf("%w\n%s must be the full path of an emulator_main that runs here: see docs/testing.md",
				err, spannerEmulatorVar)
		}
		return addr, err
	}

	var failures []error
	if program := installedEmulator(); program != "" {
		addr, err := start(program)
		if !unusable(err) {
			return addr, err
		}
		failures = append(failures, fmt.Errorf("an installed one cannot run on this system: %w", err))
	}
	if running := runningEmulator(); running != "" {
		return running, nil
	}
	if runtime.GOOS == "linux" && runtime.GOARCH == "amd64" {
		program, err := downloadedEmulator(ctx)
		if err != nil {
			return "", noEmulator(append(failures, err))
		}
		addr, err := start(program)
		if !unusable(err) {
			return addr, err
		}
		failures = append(failures, fmt.Errorf("the download cannot run on this system: %w", err))
	}
	addr, err := e.startContainer(ctx, flags)
	if err != nil {
		return "", noEmulator(append(failures, err))
	}
	return addr, nil
}

func noEmulator(failures []error) error {
	return fmt.Errorf("no Spanner emulator found: %w\n%s", errors.Join(failures...), emulatorAdvice)
}

func (c Config) emulatorFlags() (flags []string) {
	if c.PartitionLifetime > 0 {
		seconds := math.Ceil(c.PartitionLifetime.Seconds())
		flags = append(flags, fmt.Sprintf("--override_change_stream_partition_token_alive_seconds=%.0f", seconds))
	}
	return append(flags, c.EmulatorFlags...)
}

// installedEmulator returns the path of an emulator on this machine, or "".
func installedEmulator() string {
	onPath, _ := exec.LookPath(emulatorProgram)
	return cmp.Or(findInSDK("bin/cloud_spanner_emulator/"+emulatorProgram), onPath, cachedEmulator())
}

// unusable reports whether a program failed to start whatever its arguments. Newer
// emulators need a newer C++ library than some supported systems have.
func unusable(err error) bool {
	return err != nil && (errors.As(err, new(*fs.PathError)) || missingLibrary.MatchString(err.Error()))
}

// useRealSpanner sends Spanner calls to a real instance: at an endpoint with no TLS and no credentials, or
// else Google Cloud's, with the machine's default credentials. Faults and counts work as before.
func (e *Env) useRealSpanner(ctx context.Context, name, endpoint string) error {
	ids := instancePath.FindStringSubmatch(name)
	if ids == nil {
		return fmt.Errorf("%s is %q: write it as projects/PROJECT/instances/INSTANCE", cloudInstanceVar, name)
	}
	e.Project, e.Instance, e.cloud = ids[1], ids[2], true
	if endpoint != "" {
		conn, err := e.dial(endpoint)
		e.spanner = forwardTo(conn)
		return err
	}
	conn, err := gtransport.Dial(context.WithoutCancel(ctx), option.WithEndpoint("spanner.googleapis.com:443"),
		option.WithScopes(spanner.Scope, spanner.AdminScope))
	if err != nil {
		return fmt.Errorf("connect to %s: %w", name, err)
	}
	e.onClose(conn.Close)
	e.spanner = forwardTo(conn)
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
	jar := cmp.Or(os.Getenv(pubsubEmulatorVar), findInSDK("platform/pubsub-emulator/lib/*.jar"))
	java, err := exec.LookPath("java")
	if jar == "" || err != nil {
		return errNoPubSubEmulator
	}
	// Given port 0, this emulator does not say which one it took.
	port, err := child.FreePort(ctx)
	if err != nil {
		return err
	}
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

// findInSDK returns the last match of pattern in the first Cloud SDK on PATH that has
// one, or else "". The packages for apt and dnf put only a link to gcloud there.
func findInSDK(pattern string) string {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		gcloud, err := filepath.EvalSymlinks(filepath.Join(dir, "gcloud"))
		if err != nil || !filepath.IsAbs(dir) { // like exec.LookPath, run nothing from the working directory
			continue
		}
		if files, _ := filepath.Glob(filepath.Join(gcloud, "..", "..", pattern)); len(files) > 0 {
			return files[len(files)-1]
		}
	}
	return ""
}

// launch starts a server, and returns its address once it has printed its port.
func (e *Env) launch(ctx context.Context, ready *regexp.Regexp, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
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
