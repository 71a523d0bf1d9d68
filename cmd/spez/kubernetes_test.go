package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spez/spez/internal/proctest"
)

func writeFile(t *testing.T, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// startAPIServer starts etcd and kube-apiserver, and returns a kubectl for them.
func startAPIServer(t *testing.T) (kubectl func(args ...string) (string, error)) {
	t.Helper()
	etcd, apiserver, client := proctest.Need(t, "etcd"), proctest.Need(t, "kube-apiserver"), proctest.Need(t, "kubectl")
	dir, ports := t.TempDir(), []string{proctest.FreePort(t), proctest.FreePort(t), proctest.FreePort(t)}
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	der, _ := x509.MarshalECPrivateKey(key)
	keyFile := writeFile(t, dir, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})))
	token := rand.Text()

	store, peer := "http://127.0.0.1:"+ports[0], "http://127.0.0.1:"+ports[1]
	proctest.Start(t, nil, etcd, "--data-dir", filepath.Join(dir, "etcd"), "--unsafe-no-fsync", "--log-level", "error",
		"--listen-client-urls", store, "--advertise-client-urls", store,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	proctest.Start(t, nil, apiserver, "--etcd-servers", store, "--cert-dir", dir, "--secure-port", ports[2],
		"--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--endpoint-reconciler-type", "none",
		"--service-cluster-ip-range", "10.0.0.0/24", "--token-auth-file", writeFile(t, dir, "tokens", token+",test,1,system:masters\n"),
		"--service-account-issuer", "https://127.0.0.1", "--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile)

	kubectl = func(args ...string) (string, error) {
		cmd := exec.CommandContext(t.Context(), client, append([]string{"--server", "https://127.0.0.1:" + ports[2], "--token", token,
			"--insecure-skip-tls-verify", "--warnings-as-errors"}, args...)...)
		cmd.Env = []string{"HOME=" + dir}
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	proctest.Eventually(t, "the API server is ready", func() bool {
		if _, err := os.Stat(filepath.Join(dir, "apiserver.crt")); err != nil {
			return false
		}
		_, err := kubectl("get", "--raw", "/api/v1/namespaces/default")
		return err == nil
	})
	return kubectl
}

func TestLongManifestsMeetTheRestrictedStandard(t *testing.T) {
	proctest.Long(t)
	t.Parallel()
	kubectl := startAPIServer(t)
	must := func(args ...string) string {
		t.Helper()
		out, err := kubectl(args...)
		if err != nil {
			t.Fatalf("kubectl %s: %v\n%s", strings.Join(args, " "), err, out)
		}
		return out
	}
	must("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted", "pod-security.kubernetes.io/warn=restricted")
	proctest.Eventually(t, "a pod that falls short of the standard draws a warning", func() bool {
		out, err := kubectl("create", "deployment", "lax", "--image", "lax", "--dry-run=server")
		return err != nil && strings.Contains(out, "PodSecurity")
	})

	const want = `serviceaccount/spez created
configmap/spez-config created
deployment.apps/spez created
poddisruptionbudget.policy/spez created
service/spez created
`
	if got := must("apply", "-f", "../../kubernetes/"); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	// As they are shipped, both ways give the same objects.
	stored := []string{"get", "-f", "../../kubernetes/", "-o", "jsonpath={range .items[*]}{.spec}{.data}{.metadata.labels}{end}"}
	before := must(stored...)
	if applied := must("apply", "-k", "../../kubernetes/"); strings.Count(applied, "\n") != strings.Count(want, "\n") || must(stored...) != before {
		t.Errorf("after -f, -k gives\n%s%s\nwant\n%s", applied, must(stored...), before)
	}
	must("apply", "-f", "../../kubernetes/extras/archiver.yaml")
	if got := must("get", "service", "spez", "--namespace", "default", "-o", "jsonpath={.spec.type}"); got != "ClusterIP" {
		t.Errorf("the Service is of type %s", got)
	}

	own := t.TempDir()
	if err := os.CopyFS(own, os.DirFS("../../kubernetes")); err != nil {
		t.Fatal(err)
	}
	writeFile(t, own, "Kustomization", strings.NewReplacer("newName: spez", "newName: registry.example/spez", "newTag: local", "newTag: v2",
		"- DB_NAME=spez_poller_db", "- DB_NAME=orders\n      - SPEZ_SNAPSHOT=true", "FUNCTION=archiver", "FUNCTION=", "# - extras", "- extras",
	).Replace(readFile(t, own+"/Kustomization")))
	must("apply", "-k", own)
	const pod = "registry.example/spez:v2 spez-config;"
	if got := must("get", "deployments", "-o", "jsonpath={range .items[*].spec.template.spec.containers[*]}{.image} {.envFrom[*].configMapRef.name};{end}"); got != pod+pod {
		t.Errorf("after an edit of Kustomization alone, the pods have %s", got)
	}
	if got := must("get", "configmap", "spez-config", "-o", "jsonpath={.data.DB_NAME},{.data.SPEZ_SNAPSHOT},{.data.FUNCTION},{.data.POLL_RATE}"); got != "orders,true,,1000" {
		t.Errorf("after an edit of Kustomization alone, the settings are %s", got)
	}
}
