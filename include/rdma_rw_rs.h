/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Binds a consumer of <rdma/rw.h> and <rdma/mr_pool.h> to rdma_rw_rs.ko.
 *
 * Pass it to the compiler with -include, for every file of the module: a context that one
 * implementation set up must never reach the other. Each export has the signature of the
 * kernel function that it is named after. The library also creates and destroys the module's QPs.
 *
 * To call both implementations by name, define RDMA_RW_RS_NO_REBIND and include it as usual.
 */
#ifndef RDMA_RW_RS_H
#define RDMA_RW_RS_H

/*
 * Force-included, this file includes nothing, since a consumer may define pr_fmt() and the
 * like before its own includes. The kernel's headers then declare the new names.
 */
#if defined(RDMA_RW_RS_NO_REBIND) || defined(_RDMA_RW_H) || defined(_RDMA_MR_POOL_H)
#include <rdma/rw.h>

extern typeof(rdma_rw_ctx_init) rs_rdma_rw_ctx_init;
extern typeof(rdma_rw_ctx_destroy) rs_rdma_rw_ctx_destroy;
extern typeof(rdma_rw_ctx_init_bvec) rs_rdma_rw_ctx_init_bvec;
extern typeof(rdma_rw_ctx_destroy_bvec) rs_rdma_rw_ctx_destroy_bvec;
extern typeof(rdma_rw_ctx_signature_init) rs_rdma_rw_ctx_signature_init;
extern typeof(rdma_rw_ctx_destroy_signature) rs_rdma_rw_ctx_destroy_signature;
extern typeof(rdma_rw_ctx_wrs) rs_rdma_rw_ctx_wrs;
extern typeof(rdma_rw_ctx_post) rs_rdma_rw_ctx_post;
extern typeof(rdma_rw_mr_factor) rs_rdma_rw_mr_factor;
extern typeof(rdma_rw_max_send_wr) rs_rdma_rw_max_send_wr;
extern typeof(ib_mr_pool_init) rs_ib_mr_pool_init;
extern typeof(ib_mr_pool_get) rs_ib_mr_pool_get;
extern typeof(ib_mr_pool_put) rs_ib_mr_pool_put;
extern typeof(ib_mr_pool_destroy) rs_ib_mr_pool_destroy;
#endif

struct ib_mr;
struct ib_pd;
struct ib_qp;
struct ib_qp_init_attr;
struct ib_udata;
struct list_head;
struct rdma_cm_id;

int rs_rdma_create_qp(struct rdma_cm_id *id, struct ib_pd *pd, struct ib_qp_init_attr *attr);
void rs_rdma_destroy_qp(struct rdma_cm_id *id);
struct ib_qp *rs_ib_create_qp_kernel(struct ib_pd *pd, struct ib_qp_init_attr *attr,
				     const char *caller);
int rs_ib_destroy_qp_user(struct ib_qp *qp, struct ib_udata *udata);

#ifndef RDMA_RW_RS_NO_REBIND
extern typeof(rs_rdma_create_qp) rdma_create_qp;
extern typeof(rs_ib_create_qp_kernel) ib_create_qp_kernel;
struct ib_mr *rs_ib_mr_pool_get(struct ib_qp *qp, struct list_head *list);

/*
 * ib_mr_pool_get() cannot sleep, so it cannot grow a pool. A module that calls it, in any of its
 * files, leaves its QPs to ib_core, which allocates every MR at once. The call defines this symbol.
 */
extern const char rdma_rw_rs_takes_mrs __weak;

static inline struct ib_mr *rs_bound_ib_mr_pool_get(struct ib_qp *qp, struct list_head *list)
{
	asm(".weak rdma_rw_rs_takes_mrs\n.set rdma_rw_rs_takes_mrs, 1");
	return rs_ib_mr_pool_get(qp, list);
}

static inline _Bool rs_bound_takes_mrs(void)
{
	/* As data, since on some architectures code cannot name so low an address. */
	static const void *address = &rdma_rw_rs_takes_mrs;
	const void **place = &address;

	asm("" : "+r" (place));
	return *place;
}

static inline int rs_bound_rdma_create_qp(struct rdma_cm_id *id, struct ib_pd *pd,
					  struct ib_qp_init_attr *attr)
{
	if (rs_bound_takes_mrs())
		return rdma_create_qp(id, pd, attr);
	return rs_rdma_create_qp(id, pd, attr);
}

static inline struct ib_qp *rs_bound_ib_create_qp_kernel(struct ib_pd *pd,
							 struct ib_qp_init_attr *attr,
							 const char *caller)
{
	if (rs_bound_takes_mrs())
		return ib_create_qp_kernel(pd, attr, caller);
	return rs_ib_create_qp_kernel(pd, attr, caller);
}

/* Included late, this file finds these two compiled with the old names. */
#ifdef IB_VERBS_H
#define ib_create_qp(pd, attr)         ib_create_qp_kernel(pd, attr, KBUILD_MODNAME)
#define ib_destroy_qp(qp)              ib_destroy_qp_user(qp, NULL)
#endif

#define rdma_rw_ctx_init               rs_rdma_rw_ctx_init
#define rdma_rw_ctx_destroy            rs_rdma_rw_ctx_destroy
#define rdma_rw_ctx_init_bvec          rs_rdma_rw_ctx_init_bvec
#define rdma_rw_ctx_destroy_bvec       rs_rdma_rw_ctx_destroy_bvec
#define rdma_rw_ctx_signature_init     rs_rdma_rw_ctx_signature_init
#define rdma_rw_ctx_destroy_signature  rs_rdma_rw_ctx_destroy_signature
#define rdma_rw_ctx_wrs                rs_rdma_rw_ctx_wrs
#define rdma_rw_ctx_post               rs_rdma_rw_ctx_post
#define rdma_rw_mr_factor              rs_rdma_rw_mr_factor
#define rdma_rw_max_send_wr            rs_rdma_rw_max_send_wr
#define ib_mr_pool_init                rs_ib_mr_pool_init
#define ib_mr_pool_get                 rs_bound_ib_mr_pool_get
#define ib_mr_pool_put                 rs_ib_mr_pool_put
#define ib_mr_pool_destroy             rs_ib_mr_pool_destroy
#define rdma_create_qp                 rs_bound_rdma_create_qp
#define rdma_destroy_qp                rs_rdma_destroy_qp
#define ib_create_qp_kernel            rs_bound_ib_create_qp_kernel
#define ib_destroy_qp_user             rs_ib_destroy_qp_user
#endif

#endif /* RDMA_RW_RS_H */
