package speztest_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"testing"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/speztest"
)

func TestStorageFaults(t *testing.T) {
	t.Parallel()
	env, ctx := speztest.New(t, speztest.Config{}), t.Context()
	bucket := env.Storage.Bucket("bucket").Retryer(storage.WithPolicy(storage.RetryNever))
	must(t, bucket.Create(ctx, env.Project, nil))
	data := make([]byte, 600<<10)
	_, _ = rand.Read(data)
	write := func(name string, chunk int) error {
		w := bucket.Object(name).If(storage.Conditions{DoesNotExist: true}).NewWriter(ctx)
		w.ChunkSize = chunk
		_, err := w.Write(data)
		return errors.Join(err, w.Close())
	}
	stored := func(name string) bool {
		r, err := bucket.Object(name).NewReader(ctx)
		if errors.Is(err, storage.ErrObjectNotExist) {
			return false
		}
		must(t, err)
		defer r.Close()
		got, err := io.ReadAll(r)
		if !bytes.Equal(got, data) {
			t.Errorf("%s: read %d other bytes: %v", name, len(got), err)
		}
		return true
	}

	must(t, write("a=b/in chunks", 256<<10))
	if !stored("a=b/in chunks") {
		t.Error("a resumable upload left no object")
	}
	if e, ok := errors.AsType[*googleapi.Error](write("a=b/in chunks", 0)); !ok || e.Code != 412 {
		t.Errorf("a second create gave %v, want 412", e)
	}
	refusal := status.Error(codes.Unavailable, "down")
	for name, f := range map[string]speztest.Fault{"before": {Err: refusal}, "during": {Err: refusal, After: 100_000}, "after": {DropReply: true}} {
		f.Method, f.Match = "WriteObject", func(c speztest.Call) bool { return c.Object == name }
		env.Inject(f)
		if err := write(name, 0); err == nil || stored(name) != f.DropReply {
			t.Errorf("a fault %s the upload: error %v, stored %v", name, err, stored(name))
		}
	}

	// The client resumes a broken download with a second request.
	before := env.Count("ReadObject")
	env.Inject(speztest.Fault{Method: "ReadObject", Times: 1, After: 1000, Err: refusal})
	if !stored("after") || env.Count("ReadObject") != before+2 {
		t.Errorf("a cut download took %d requests, want 2", env.Count("ReadObject")-before)
	}
}
