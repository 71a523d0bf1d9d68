package main

import (
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"sigs.k8s.io/yaml"

	"github.com/spez/spez/speztest"
)

type probe struct{ HTTPGet struct{ Path, Port string } }

type container struct {
	Args         []string
	WorkingDir   string
	VolumeMounts []struct{ Name, MountPath string }
	Env          []struct{ Name, Value string }
	Ports        []struct {
		Name          string
		ContainerPort int
	}
	StartupProbe, LivenessProbe, ReadinessProbe probe
}

// manifest has the fields of a ConfigMap and a Deployment that reach the process.
type manifest struct {
	Data map[string]string
	Spec struct {
		Template struct {
			Spec struct{ Containers []container }
		}
	}
}

// readManifest reads the last document of a file.
func readManifest(t *testing.T, name string) (m manifest) {
	t.Helper()
	documents := strings.Split(readFile(t, "../../kubernetes/"+name), "\n---\n")
	if err := yaml.Unmarshal([]byte(documents[len(documents)-1]), &m); err != nil {
		t.Fatal(err)
	}
	return m
}

// startPod starts a Deployment's container as a process, and checks its probes.
// Only the port is changed, to one that is free.
func startPod(c cli, file string) *process {
	t := c.t
	t.Helper()
	pod := readManifest(t, file).Spec.Template.Spec.Containers[0]
	port := pod.Ports[0]
	for _, v := range pod.Env {
		c = c.with(v.Name + "=" + strings.Replace(v.Value, ":"+strconv.Itoa(port.ContainerPort), "127.0.0.1:0", 1))
	}
	p := c.start(pod.Args...)
	for _, probe := range []probe{pod.StartupProbe, pod.LivenessProbe, pod.ReadinessProbe} {
		if got := fetch(t, p.adminURL()+strings.TrimPrefix(probe.HTTPGet.Path, "/")); got != "ok\n" || probe.HTTPGet.Port != port.Name {
			t.Errorf("%+v: got %q", probe, got)
		}
	}
	return p
}

// The ConfigMap turns googleTelemetry on. The stack fails this test if anything
// asks the metadata server, and the cli if anything opens an HTTPS connection.
func TestDeploymentCapturesRows(t *testing.T) {
	t.Parallel()
	settings := readManifest(t, "configmap.yaml").Data
	for _, line := range strings.Fields(readFile(t, "internal/config/testdata/java.env")) {
		name, _, _ := strings.Cut(line, "=")
		if _, ok := settings[name]; !ok {
			t.Errorf("the ConfigMap lacks the Java Spez's %s", name)
		}
	}
	env := speztest.New(t, speztest.Config{Instance: settings["INSTANCE_NAME"]})
	s := &shop{stack: env, cli: newCLI(t, env.Environ()...)}
	for name, value := range settings {
		s.cli = s.with(name + "=" + value)
	}
	s.ok("setup", "--sample")
	s.subscribe(settings["TABLE_NAME"])
	var err error
	name := "projects/" + env.Project + "/instances/" + env.Instance + "/databases/" + settings["DB_NAME"]
	if s.source, err = spanner.NewClient(t.Context(), name, env.ClientOptions("")...); err != nil {
		t.Fatal(err)
	}
	defer s.source.Close()

	s.paint(settings["TABLE_NAME"], 1, 2)
	owner := startPod(s.cli, "deployment.yaml")
	s.awaitMessages(2)
	standby := startPod(s.cli, "deployment.yaml") // is ready too
	owner.stop()
	s.paint(settings["TABLE_NAME"], 3, 3)
	s.awaitMessages(3)
	standby.stop().says("googleTelemetry is ignored")
	s.expect(1, 2, 3)

	for line := range strings.Lines(owner.stderr.String() + standby.stderr.String()) {
		var entry struct{ Severity, Message string }
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.Severity == "" || entry.Message == "" {
			t.Errorf("Cloud Logging would not understand %s", line)
		}
	}
}

func TestTheStepsOfTheFirstDeployAreWhole(t *testing.T) {
	t.Parallel()
	s, page := newShop(t), readFile(t, "../../docs/deploying.md")
	for name, value := range readManifest(t, "configmap.yaml").Data {
		s.cli = s.with(name + "=" + value)
	}
	script := s.ok("setup", "--print")
	enabled := strings.Split(regexp.MustCompile(`services enable .*\{(.*)\}`).FindStringSubmatch(page)[1], ",")
	for _, api := range gcloudCalls(t, script)[0] {
		if name, ok := strings.CutSuffix(api, ".googleapis.com"); ok && !slices.Contains(enabled, name) {
			t.Errorf("the steps do not enable %s", api)
		}
	}
	// The steps run parts of the script, each from a heading to the next blank line.
	var calls []string
	for _, part := range regexp.MustCompile(`sed -n '/\^(.*)/,/\^\$/p' setup.sh`).FindAllStringSubmatch(page, -1) {
		_, block, _ := strings.Cut(script, "\n"+part[1])
		block, _, _ = strings.Cut(block, "\n\n")
		for _, call := range gcloudCalls(t, "#"+block) {
			calls = append(calls, strings.Join(call, " "))
		}
	}
	wantAll(t, strings.Join(calls, "\n"), "roles/spanner.databaseUser", "roles/pubsub.publisher",
		"run deploy archiver", "eventarc triggers create")
	wantAll(t, page, "--role=roles/artifactregistry.reader")
}

func TestThePodsHaveTheirFilesAndAreScraped(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"deployment.yaml", "extras/archiver.yaml"} {
		pod := readManifest(t, file).Spec.Template.Spec.Containers[0]
		if !slices.Contains(pod.VolumeMounts, struct{ Name, MountPath string }{"files", pod.WorkingDir}) {
			t.Errorf("%s: no files are mounted at %q, where spez.conf is read", file, pod.WorkingDir)
		}
		wantAll(t, readFile(t, "../../kubernetes/extras/podmonitoring.yaml"), "{port: "+pod.Ports[0].Name+", path: /metrics,")
	}
}
