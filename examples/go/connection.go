package main

import (
	"cmp"
	"context"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// connect returns a connection that retries unary calls, and logs those that still fail.
func connect() (*grpc.ClientConn, error) {
	serviceConfig, err := os.ReadFile("../service-config.json")
	if err != nil {
		return nil, err
	}
	reconnects := backoff.DefaultConfig
	reconnects.MaxDelay = 2 * time.Second
	return grpc.NewClient(cmp.Or(os.Getenv("GANTRY_SERVER"), "127.0.0.1:7440"),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(string(serviceConfig)),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnects, MinConnectTimeout: 10 * time.Second}),
		// Keepalive notices a connection that has gone silent.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second}),
		grpc.WithUnaryInterceptor(logFailure))
}

// isPassing says whether a stream that ended with err is worth opening again. A proxy's reset shows as Internal.
func isPassing(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.ResourceExhausted || code == codes.Internal
}

func logFailure(ctx context.Context, method string, request, response any, connection *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	err := invoke(ctx, method, request, response, connection, options...)
	if err != nil {
		log.Println(method, "failed:", err)
	}
	return err
}
