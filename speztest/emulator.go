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

	// emulatorVersion is the Spanner emulator that the tests are known to pass on.
	emulatorVersion = "1.5.28"
)

var (
	errNoSpannerEmulator = errors.New("no Spanner emulator found. " + emulatorAdvice(runtime.GOOS, runtime.GOARCH))
	errNoPubSubEmulator  = errors.New("no Pub/Sub emulator found: install Java and run `gcloud components install pubsub-emulator`, or set " + pubsubEmulatorVar + " to its jar")

	spannerReady   = regexp.MustCompile(`Server address: \S*:(\d+)\s`)
	pubsubReady    = regexp.MustCompile(`listening on (\d+)\s`)
	missingLibrary = regexp.MustCompile(`GLIBC\S* not found|error while loading shared libraries`)
	instancePath   = regexp.MustCompile(`^projects/([^/]+)/instances/([^/]+)$`)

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
	switch code := status.Code(err); {
	case code == codes.Unavailable && addr == runningEmulator():
		return fmt.Errorf("no Spanner emulator answers at %s, which SPANNER_EMULATOR_HOST names: start it, or unset that to see how to get one", addr)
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

// emulatorAdvice says, in two lines, how to get the Spanner emulator on a platform.
func emulatorAdvice(goos, goarch string) string {
	const (
		tarball   = "https://storage.googleapis.com/cloud-spanner-emulator/releases/" + emulatorVersion + "/cloud-spanner-emulator_linux_amd64-" + emulatorVersion + ".tar.gz"
		container = "`docker run -d -p 127.0.0.1:9010:9010 gcr.io/cloud-spanner-emulator/emulator:" + emulatorVersion + "` and `export SPANNER_EMULATOR_HOST=127.0.0.1:9010`"
	)
	if goos != "linux" || goarch != "amd64" {
		return "Run " + container + ".\n" +
			"Google's download and `gcloud components install cloud-spanner-emulator` are only for Linux on x86-64. See docs/testing.md."
	}
	return "Run `curl -fL " + tarball + " | tar -xz && chmod +x emulator_main && export " + spannerEmulatorVar + "=$PWD/emulator_main`.\n" +
		"Or run `gcloud components install cloud-spanner-emulator` (if gcloud came from apt or dnf, install google-cloud-cli-spanner-emulator); or " + container + ". See docs/testing.md."
}

// spannerEmulator starts an emulator if one is installed, and otherwise falls
// back on one that is running. It returns the address.
func (e *Env) spannerEmulator(ctx context.Context, cfg Config) (string, error) {
	args := []string{"--host_port=127.0.0.1:0"}
	if cfg.PartitionLifetime > 0 {
		args = append(args, fmt.Sprintf("--override_change_stream_partition_token_alive_seconds=%.0f", math.Ceil(cfg.PartitionLifetime.Seconds())))
	}
	args = append(args, cfg.EmulatorFlags...)
	if program := os.Getenv(spannerEmulatorVar); program != "" {
		addr, err := e.launch(ctx, spannerReady, program, args...)
		if err != nil {
			err = fmt.Errorf("%w\n%s must be the full path of an emulator_main that runs here: see docs/testing.md", err, spannerEmulatorVar)
		}
		return addr, err
	}

	program := findInSDK("bin/cloud_spanner_emulator/emulator_main")
	if program == "" {
		program, _ = exec.LookPath("emulator_main")
	}
	err := errNoSpannerEmulator
	if program != "" {
		var addr string
		if addr, err = e.launch(ctx, spannerReady, program, args...); err == nil || !unusable(err) {
			return addr, err
		}
		err = fmt.Errorf("%w\nThat emulator cannot run on this system. %s", err, emulatorAdvice(runtime.GOOS, runtime.GOARCH))
	}
	if running := runningEmulator(); running != "" {
		return running, nil
	}
	return "", err
}

// unusable reports whether a program failed to start whatever its arguments. Newer
// emulators need a newer C++ library than some supported systems have.
func unusable(err error) bool {
	return errors.As(err, new(*fs.PathError)) || missingLibrary.MatchString(err.Error())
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
