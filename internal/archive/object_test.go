package archive

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// No local server has organization policies, so the replies are written out here.
func TestPutTellsAnExistingObjectFromAPolicysRefusal(t *testing.T) {
	for message, stored := range map[string]bool{
		"At least one of the pre-conditions you specified did not hold.":               true,
		"Request violates constraint 'constraints/gcp.restrictNonCmekServices'":        false,
		"Precondition failed: constraint 'constraints/storage.retentionPolicySeconds'": false,
		"": false,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			w.WriteHeader(http.StatusPreconditionFailed)
			fmt.Fprintf(w, `{"error": {"code": 412, "message": %q, "errors": [{"reason": "conditionNotMet"}]}}`, message)
		}))
		defer server.Close()
		t.Setenv("STORAGE_EMULATOR_HOST", server.URL)
		client := must(storage.NewClient(t.Context()))
		defer client.Close()
		if err := (Location{Bucket: "bucket"}).Put(t.Context(), client, Object{Name: "o"}); (err == nil) != stored {
			t.Errorf("after %q, Put = %v", message, err)
		}
	}
}

func TestOtherWaysToSayThatAnObjectExists(t *testing.T) {
	forbidden := func(permission string) error {
		return &googleapi.Error{Code: http.StatusForbidden, Message: "The account does not have " + permission + " access to the object."}
	}
	for err, stored := range map[error]bool{
		forbidden("storage.objects.delete"): true,
		forbidden("storage.objects.create"): false,
		fmt.Errorf("close: %w", status.Error(codes.FailedPrecondition, "At least one of the pre-conditions you specified did not hold.")): true,
		fmt.Errorf("close: %w", status.Error(codes.FailedPrecondition, "The bucket's key is disabled.")):                                  false,
	} {
		if alreadyStored(err) != stored {
			t.Errorf("%v: stored is %t", err, !stored)
		}
	}
}
