package speztest

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
)

type silentServer struct{}

func (silentServer) RoundTrip(req *http.Request) (*http.Response, error) {
	<-req.Context().Done()
	return nil, req.Context().Err()
}

func TestASilentDownloadEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := &http.Client{Transport: silentServer{}}
		err := download(t.Context(), client, "http://127.0.0.1/archive", filepath.Join(t.TempDir(), "program"))
		if err == nil || !strings.Contains(err.Error(), "nothing came for 1m0s") {
			t.Error(err)
		}
	})
}
